//! A job's own certificate authority.

use std::io;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use sateen_credentials::Certificates;

/// The authority's key is dropped here, so nobody can ever sign a second certificate. Neither
/// certificate expires, since nothing trusts them once their job has ended.
pub(crate) fn make_certificates() -> io::Result<Certificates> {
    let make = || {
        let (authority_key, key) = (KeyPair::generate()?, KeyPair::generate()?);
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.distinguished_name.push(DnType::CommonName, "a Sateen job's authority");
        let mut own = CertificateParams::new([Certificates::NAME.to_owned()])?;
        own.distinguished_name.push(DnType::CommonName, Certificates::NAME);
        Ok(Certificates {
            authority: authority.self_signed(&authority_key)?.pem(),
            certificate: own.signed_by(&key, &Issuer::new(authority, authority_key))?.pem(),
            key: key.serialize_pem(),
        })
    };
    make().map_err(|error: rcgen::Error| {
        io::Error::other(format!("cannot make the job's certificates: {error}"))
    })
}
