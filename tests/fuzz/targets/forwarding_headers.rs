//! Whatever a client writes in a forwarding header, it cannot choose its own address.

#![no_main]

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::LazyLock;

use http::{Extensions, HeaderMap, HeaderValue};
use tower_request_key::{ClientIpExtractor, client_ip};

const CLIENT: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const PROXY: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));

struct Header {
    name: &'static str,
    /// What two trusted proxies add for `CLIENT`.
    vouching: &'static [u8],
    extractor: ClientIpExtractor,
}

static HEADERS: LazyLock<[Header; 2]> = LazyLock::new(|| {
    let trusting = client_ip().trusted_proxies(["10.0.0.0/8", "fd00::/8"]).unwrap();
    [
        ("x-forwarded-for", "192.0.2.1, 10.0.0.2"),
        ("forwarded", r#"for=192.0.2.1;host="a,b", for="[fd00::2]:80""#),
    ]
    .map(|(name, vouching)| Header {
        name,
        vouching: vouching.as_bytes(),
        extractor: trusting.clone().header(name).unwrap(),
    })
});

impl Header {
    /// The client of a request from `peer` with these lines, if HTTP can carry them.
    fn client(&self, peer: IpAddr, lines: &[u8]) -> Option<IpAddr> {
        let (mut headers, mut extensions) = (HeaderMap::new(), Extensions::new());
        for line in lines.split(|&byte| byte == b'\n') {
            headers.append(self.name, HeaderValue::from_bytes(line).ok()?);
        }
        extensions.insert(SocketAddr::new(peer, 4000));
        let client = self.extractor.find(&headers, &extensions);
        assert_eq!(client.key().to_string().parse(), Ok(client.key()));
        Some(client.address().expect("a request with a peer has a client"))
    }
}

libfuzzer_sys::fuzz_target!(|written: &[u8]| {
    for header in &*HEADERS {
        let Some(vouched) = header.client(PROXY, written) else { return };
        assert_eq!(vouched, vouched.to_canonical());
        assert_eq!(header.client(CLIENT, written), Some(CLIENT));
        for joint in [&b", "[..], b"\n"] {
            let forwarded = [written, joint, header.vouching].concat();
            assert_eq!(header.client(PROXY, &forwarded), Some(CLIENT));
        }
    }
});
