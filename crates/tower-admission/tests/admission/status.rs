use http::{HeaderMap, HeaderValue};
use tonic::{Code, Status};
use tower_admission::{Reason, Refusal};

use crate::scripted::{refusal, refusing, send, typed};

#[test]
fn a_refusal_becomes_a_status_and_back() {
    let refusal = refusal(Reason::OverQuota, Some(1_500));
    let status = Status::from(refusal.clone());
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "2");
    assert_eq!(Refusal::from_status(&status), Some(refusal));
    assert_eq!(Refusal::from_status(&Status::unavailable("down")), None);
}

#[test]
fn a_refusal_from_fail_mode_is_found_in_the_status() {
    let refusal = refusal(Reason::Full, None);
    assert_eq!(Refusal::from_status(&Status::from_error(refusal.clone().into())), Some(refusal));
}

#[tokio::test]
async fn a_layers_reply_is_local_and_an_exact_copy_of_it_is_not() {
    let refusal = refusal(Reason::Full, Some(5_000));
    let response = send(&refusing(refusal.clone()), typed("application/grpc")).await;
    let local = Status::from_header_map(response.headers()).unwrap();
    assert_eq!(local.message(), refusal.to_string());
    assert_eq!(Refusal::from_status(&local), Some(refusal));

    let copy = |value: &HeaderValue| HeaderValue::from_bytes(value.as_bytes()).unwrap();
    let received: HeaderMap =
        response.headers().iter().map(|(name, value)| (name.clone(), copy(value))).collect();
    assert_eq!(&received, response.headers());
    assert_eq!(Refusal::from_status(&Status::from_header_map(&received).unwrap()), None);
}
