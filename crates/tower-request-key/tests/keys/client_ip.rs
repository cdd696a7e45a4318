use fastrand::Rng;
use tower_request_key::{self as key, ClientIpExtractor, Extractor, Key};

use crate::{ip, logged, request, request_from};

const PROXY: &str = "10.0.0.1";

fn behind_proxies() -> ClientIpExtractor {
    key::client_ip().trusted_proxies(["10.0.0.0/8", "fd00::/8"]).unwrap()
}

fn client(settings: &ClientIpExtractor, peer: &str, headers: &[(&str, &[u8])]) -> String {
    let request = request_from(peer, headers);
    let found = settings.find(&request.headers, &request.extensions);
    assert_eq!(Extractor::from(settings.clone()).extract(&request), Some(found.key()));
    found.address().unwrap().to_string()
}

#[test]
fn forwarding_headers_count_only_from_trusted_proxies() {
    let forged: &[(&str, &[u8])] = &[("x-forwarded-for", b"203.0.113.9")];
    assert_eq!(client(&key::client_ip(), PROXY, forged), PROXY);
    assert_eq!(client(&behind_proxies(), "192.0.2.1", forged), "192.0.2.1");
    assert_eq!(client(&behind_proxies(), PROXY, forged), "203.0.113.9");
    assert_eq!(client(&behind_proxies(), "::ffff:10.0.0.1", forged), "203.0.113.9");
}

#[test]
fn the_client_is_the_nearest_hop_that_is_not_trusted() {
    for (value, expected) in [
        ("203.0.113.9, 192.0.2.1, 10.0.0.2,fd00::1", "192.0.2.1"),
        ("192.0.2.1, ::ffff:10.0.0.2", "192.0.2.1"),
        ("10.0.0.3, 10.0.0.2", "10.0.0.3"),
        ("192.0.2.1:80", "192.0.2.1"),
        ("\"192.0.2.1\"", "192.0.2.1"),
        ("2001:db8::1:80", "2001:db8::1:80"),
        ("[2001:db8::1]", "2001:db8::1"),
        ("\t[2001:db8::1]:80 ", "2001:db8::1"),
        // A malformed hop is never skipped.
        ("203.0.113.9, unknown, 10.0.0.2", "10.0.0.2"),
        ("203.0.113.9, 192.0.2.1:http", PROXY),
        ("203.0.113.9,", PROXY),
        ("", PROXY),
    ] {
        let headers = [("x-forwarded-for", value.as_bytes())];
        assert_eq!(client(&behind_proxies(), PROXY, &headers), expected, "{value}");
    }
}

#[test]
fn all_lines_of_the_header_are_one_list() {
    let lines = [&b"203.0.113.9"[..], b"203.0.113.8, 192.0.2.1", b"10.0.0.2"];
    let headers = lines.map(|line| ("x-forwarded-for", line));
    assert_eq!(client(&behind_proxies(), PROXY, &headers), "192.0.2.1");
}

#[test]
fn only_the_named_header_is_read() {
    let settings = behind_proxies().header(" CF-Connecting-IP ").unwrap();
    let headers: &[(&str, &[u8])] = &[
        ("x-forwarded-for", b"203.0.113.9"),
        ("forwarded", b"for=203.0.113.8"),
        ("cf-connecting-ip", b"192.0.2.1"),
    ];
    assert_eq!(client(&settings, PROXY, headers), "192.0.2.1");
    assert_eq!(client(&settings, PROXY, &headers[..2]), PROXY);
    assert_eq!(client(&behind_proxies(), PROXY, &headers[1..]), PROXY);
}

#[test]
fn forwarded_is_read_as_its_rfc_defines() {
    let settings = behind_proxies().header("Forwarded").unwrap();
    for (value, expected) in [
        ("for=192.0.2.1;proto=http;by=203.0.113.9", "192.0.2.1"),
        (r#"For="[2001:db8::17]:4711""#, "2001:db8::17"),
        (r#"for="192.0.2.1:_hidden""#, "192.0.2.1"),
        ("for=203.0.113.9, proto=https; for=192.0.2.1, for=10.0.0.2", "192.0.2.1"),
        // The client chooses the host that its proxy quotes.
        (r#"for=192.0.2.1;host="x,for=203.0.113.9""#, "192.0.2.1"),
        (r#"for=192.0.2.1;host="x;for=203.0.113.9""#, "192.0.2.1"),
        (r#"for=192.0.2.1;host="x\",for=203.0.113.9;a=\"\\""#, "192.0.2.1"),
        ("for=192.0.2.1;for=203.0.113.9", PROXY),
        ("for=203.0.113.9, for=unknown", PROXY),
        ("for=203.0.113.9, for=_hidden", PROXY),
        ("for=203.0.113.9, proto=https", PROXY),
        ("203.0.113.9", PROXY),
    ] {
        assert_eq!(
            client(&settings, PROXY, &[("forwarded", value.as_bytes())]),
            expected,
            "{value}"
        );
    }
}

#[test]
fn nothing_that_a_client_sends_changes_what_its_proxy_appends() {
    let pieces: [&[u8]; 12] =
        [b"\"", b"\\", b",", b";", b"for=", b"[", b"]", b":", b" ", b"\xff", b"10.0.0.2", b"::1"];
    let mut random = Rng::with_seed(4);
    for (name, appended) in
        [("x-forwarded-for", ", 192.0.2.1"), ("forwarded", ", for=\"192.0.2.1\"")]
    {
        let settings = behind_proxies().header(name).unwrap();
        for _ in 0..5_000 {
            let sent: Vec<_> =
                (0..random.usize(..10)).map(|_| random.choice(pieces).unwrap()).collect();
            let sent = sent.concat();
            let forwarded = [&sent, appended.as_bytes()].concat();
            assert_eq!(client(&settings, PROXY, &[(name, &forwarded)]), "192.0.2.1");
            let alone = client(&settings, PROXY, &[(name, &sent)]);
            assert!(alone == PROXY || alone == "10.0.0.2" || alone.contains(':'), "{alone}");
        }
    }
}

#[test]
fn at_most_32_hops_are_read() {
    for (proxies, expected) in [(31, "192.0.2.1"), (32, "10.0.0.2")] {
        let value = format!("192.0.2.1{}", ",10.0.0.2".repeat(proxies));
        let headers = [("x-forwarded-for", value.as_bytes())];
        assert_eq!(client(&behind_proxies(), PROXY, &headers), expected);
    }
}

#[test]
fn ipv6_clients_are_grouped_by_prefix() {
    assert_eq!(ip("2001:db8:0:100::1"), ip("2001:db8:0:1ff::2"));
    assert_ne!(ip("2001:db8:0:100::1"), ip("2001:db8:0:200::1"));
    let by_64 = Extractor::from(key::client_ip().ipv6_prefix(64).unwrap());
    let key = by_64.extract(&request_from("2001:db8:0:1ff::2", &[])).unwrap();
    assert_eq!(key.to_string(), "ip:2001:db8:0:1ff::/64");
}

#[test]
fn proxy_ranges_work_as_people_type_them() {
    for typed in
        ["10.0.0.1", " 10.0.0.0 / 8 ", "10.9.9.9/8", "::FFFF:10.0.0.0/104", "::ffff:10.0.0.1"]
    {
        let settings = key::client_ip().trusted_proxies([typed]).unwrap();
        let headers: &[(&str, &[u8])] = &[("x-forwarded-for", b"192.0.2.1")];
        assert_eq!(client(&settings, PROXY, headers), "192.0.2.1", "{typed}");
        assert_eq!(client(&settings, "11.0.0.1", headers), "11.0.0.1", "{typed}");
    }
}

#[test]
fn bad_settings_say_what_to_write() {
    for typed in ["", "10.0.0.0/33", "10.*", "proxy.internal", "10.0.0.1, 10.0.0.2"] {
        let message = key::client_ip().trusted_proxies([typed]).unwrap_err().to_string();
        assert!(message.contains(&format!("{typed:?}")) && message.contains("\"10.0.0.0/8\""));
    }
    assert!(key::client_ip().trusted_proxies([PROXY; 4096]).is_ok());
    for (result, advice) in [
        (key::client_ip().trusted_proxies(std::iter::repeat(PROXY)), "more than 4096"),
        (key::client_ip().header("x-real-ip"), "trusted_proxies"),
        (behind_proxies().header("x real ip"), "not a header name"),
        (key::client_ip().ipv6_prefix(0), "1 to 128"),
        (key::client_ip().ipv6_prefix(129), "1 to 128"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(advice), "{message}");
    }
}

#[test]
fn without_a_peer_no_header_is_believed() {
    let request = request("/", &[("x-forwarded-for", b"192.0.2.1")]);
    let log = logged(|| {
        let found = behind_proxies().find(&request.headers, &request.extensions);
        assert_eq!((found.address(), found.key()), (None, Key::anonymous()));
    });
    assert!(log.contains("no peer address"), "{log}");
    assert_eq!(Extractor::from(behind_proxies()).extract(&request), None);
}
