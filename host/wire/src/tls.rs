//! TLS 1.3, in which each side trusts the job's own authority and no other.

use std::io;
use std::sync::Arc;

use sateen_credentials::Certificates;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector, client};

use crate::Tunnel;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

/// The clients of Kubernetes and ZooKeeper use the process's provider, and would not choose one.
pub(crate) fn choose_provider() {
    if CryptoProvider::get_default().is_none() {
        // It fails only if another thread was first.
        let _ = Arc::unwrap_or_clone(provider()).install_default();
    }
}

fn parse(
    Certificates { authority, certificate, key }: &Certificates,
) -> Result<(RootCertStore, Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(authority.as_bytes())?)?;
    let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes())?];
    Ok((roots, chain, PrivateKeyDer::from_pem_slice(key.as_bytes())?))
}

fn explained<T>(configure: impl FnOnce() -> Result<T>) -> io::Result<T> {
    configure()
        .map_err(|error| io::Error::other(format!("the job's certificates are damaged: {error}")))
}

pub(crate) fn acceptor(certificates: &Certificates) -> io::Result<TlsAcceptor> {
    explained(|| {
        let (roots, chain, key) = parse(certificates)?;

        let config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).build()?,
            )
            .with_single_cert(chain, key)?;
        Ok(Arc::new(config).into())
    })
}

pub(crate) async fn connect<T: Tunnel>(
    stream: T,
    certificates: &Certificates,
) -> io::Result<client::TlsStream<T>> {
    let (connector, name) = explained(|| {
        let (roots, chain, key) = parse(certificates)?;
        let config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        Ok((TlsConnector::from(Arc::new(config)), ServerName::try_from(Certificates::NAME)?))
    })?;
    connector.connect(name, stream).await
}
