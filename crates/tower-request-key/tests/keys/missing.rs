use tower_request_key::{self as key, Extractor, Key, Resolved};

use crate::{logged, request};

#[test]
fn requests_without_a_key_are_anonymous_with_one_warning_that_names_the_fix() {
    let extractor = key::global().and(key::bearer().or(key::client_ip()));
    let log = logged(|| {
        for clone in [extractor.clone(), extractor.clone(), extractor] {
            assert_eq!(clone.resolve(&request("/", &[])), Resolved::Anonymous);
        }
    });
    assert_eq!(log.lines().count(), 1, "{log}");
    assert!(log.contains("WARN") && log.contains("into_make_service_with_connect_info"), "{log}");
}

#[test]
fn a_chosen_rule_applies_quietly_and_only_without_a_key() {
    let log = logged(|| {
        for (extractor, missing) in [
            (key::bearer().refuse_if_missing(), Resolved::Refuse),
            (key::bearer().pass_if_missing(), Resolved::Pass),
        ] {
            assert_eq!(extractor.resolve(&request("/", &[])), missing);
            let with_token = request("/", &[("authorization", b"Bearer t")]);
            assert_eq!(extractor.resolve(&with_token), Resolved::Key(Key::secret("t")));
        }
    });
    assert_eq!(log, "");
}

#[test]
fn a_combination_follows_its_own_rule_or_the_strictest_of_its_missing_parts() {
    let (absent, present) = (key::bearer, key::global);
    let cases: [(Extractor, Resolved); 7] = [
        (absent().refuse_if_missing().and(present()), Resolved::Refuse),
        (present().refuse_if_missing().and(absent().pass_if_missing()), Resolved::Pass),
        (present().pass_if_missing().and(absent()), Resolved::Anonymous),
        (absent().pass_if_missing().and(absent()), Resolved::Anonymous),
        (absent().refuse_if_missing().or(absent()), Resolved::Refuse),
        (absent().refuse_if_missing().or(present()), Resolved::Key(Key::global())),
        (absent().refuse_if_missing().or(absent()).pass_if_missing(), Resolved::Pass),
    ];
    logged(|| {
        for (extractor, expected) in cases {
            assert_eq!(extractor.resolve(&request("/", &[])), expected, "{extractor:?}");
        }
    });
}
