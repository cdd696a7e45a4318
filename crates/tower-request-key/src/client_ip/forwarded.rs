//! Reads forwarding headers from the right.
//!
//! The left of such a header is whatever the client sent. So it is read as bytes, backwards, and
//! only as far as needed: no stray quote or invalid UTF-8 there can change how the proxies' entries
//! read. The `rfc7239` crate also splits inside quotes, where a proxy repeats the client's `Host`.

use std::iter;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName};

/// The hops in all lines of the header, nearest first. A malformed one is `None`.
pub(super) fn hops(headers: &HeaderMap, name: &HeaderName) -> impl Iterator<Item = Option<IpAddr>> {
    let read = if name == FORWARDED { forwarded_for } else { node };
    headers.get_all(name).into_iter().rev().flat_map(|line| rsplit(line.as_bytes(), b',')).map(read)
}

/// The address in the one `for` parameter of an element such as `for=192.0.2.1;proto=https`.
fn forwarded_for(element: &[u8]) -> Option<IpAddr> {
    let mut values = rsplit(element, b';').filter_map(|pair| {
        let (name, value) = pair.trim_ascii().split_at_checked("for=".len())?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    });
    match (values.next(), values.next()) {
        (Some(value), None) => node(value),
        _ => None,
    }
}

/// An address, with or without quotes, brackets and a port.
fn node(entry: &[u8]) -> Option<IpAddr> {
    let entry = str::from_utf8(entry.trim_ascii()).ok()?;
    let entry = enclosed(entry, '"', '"').unwrap_or(entry);
    if let Ok(address) = entry.parse() {
        return Some(address);
    }
    let host = match entry.rsplit_once(':') {
        Some((host, port)) if is_port(port) => host,
        _ => entry,
    };
    match enclosed(host, '[', ']') {
        Some(host) => host.parse::<Ipv6Addr>().ok().map(IpAddr::V6),
        None => host.parse::<Ipv4Addr>().ok().map(IpAddr::V4),
    }
}

/// RFC 7239 lets a proxy hide the port behind a name that starts with an underscore.
fn is_port(text: &str) -> bool {
    match text.strip_prefix('_') {
        Some(name) => name.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b)),
        None => text.parse::<u16>().is_ok(),
    }
}

fn enclosed(text: &str, open: char, close: char) -> Option<&str> {
    text.strip_prefix(open)?.strip_suffix(close)
}

/// Splits at each `separator` outside quotes, last piece first.
fn rsplit(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut unread = Some(text);
    iter::from_fn(move || {
        let text = unread?;
        let at = last_unquoted(text, separator);
        unread = at.map(|at| &text[..at]);
        Some(at.map_or(text, |at| &text[at + 1..]))
    })
}

fn last_unquoted(text: &[u8], separator: u8) -> Option<usize> {
    let mut quoted = false;
    for (at, &byte) in text.iter().enumerate().rev() {
        if byte == b'"' {
            // Going backwards, a string ends at the first quote that follows no backslash.
            quoted = !quoted || text[..at].ends_with(b"\\");
        } else if byte == separator && !quoted {
            return Some(at);
        }
    }
    None
}
