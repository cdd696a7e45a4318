//! A server that speaks TLS, with certificates made for it.

use std::fs;
use std::path::PathBuf;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use crate::{Port, Redis};

/// A server with a TLS port. Its certificate is for `localhost` and `127.0.0.1`, signed by an
/// authority of its own, and it asks clients for none.
#[derive(Debug)]
pub struct TlsRedis {
    server: Redis,
    port: Port,
    files: TempDir,
}

impl TlsRedis {
    /// Starts an empty server.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts an empty server with more arguments.
    pub fn start_with(args: &[&str]) -> Self {
        let files = TempDir::with_prefix("redis-harness-").expect("make a temporary directory");
        let port = Port::reserve();
        let mut config = format!("tls-port {}\ntls-auth-clients no\n", port.number());
        for (setting, pem) in certificates().expect("make certificates") {
            let path = files.path().join(setting);
            fs::write(&path, pem).expect("write a certificate");
            config += &format!("{setting} {path:?}\n");
        }
        Self { server: Redis::start_configured(&config, args), port, files }
    }

    /// `rediss://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("rediss://127.0.0.1:{}", self.port())
    }

    /// The TLS port.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// The file with the authority's certificate.
    pub fn ca_path(&self) -> PathBuf {
        self.files.path().join("tls-ca-cert-file")
    }

    /// The authority's certificate.
    pub fn ca_pem(&self) -> String {
        fs::read_to_string(self.ca_path()).expect("read the certificate")
    }

    /// The server, for commands and faults. Its own URL is a second port, without TLS.
    pub fn server(&self) -> &Redis {
        &self.server
    }
}

/// Each file's contents, by the setting that names it.
fn certificates() -> Result<[(&'static str, String); 3], rcgen::Error> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "test authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    let key = KeyPair::generate()?;
    let names = ["localhost".to_owned(), "127.0.0.1".to_owned()];
    let certificate = CertificateParams::new(names)?.signed_by(&key, &authority)?;
    Ok([
        ("tls-ca-cert-file", authority.pem()),
        ("tls-cert-file", certificate.pem()),
        ("tls-key-file", key.serialize_pem()),
    ])
}
