//! A job's own certificate authority.

use std::io;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use sateen_credentials::Certificates;
use sateen_job_folder::JobDir;

/// A caller accepts only [`Certificates::NAME`], so a ticket's holder cannot pose as a server.
const TICKET_NAME: &str = "ticket";

/// Writes the certificates of the job's processes and of its tickets, and returns the former.
///
/// The authority's key is dropped here, so nobody can ever sign another certificate. None expires,
/// since nothing trusts them once their job has ended.
pub(crate) fn make_certificates(dir: &JobDir) -> io::Result<Certificates> {
    let make = || {
        let (authority_key, mut authority) = (KeyPair::generate()?, CertificateParams::default());
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.distinguished_name.push(DnType::CommonName, "a Sateen job's authority");
        let pem = authority.self_signed(&authority_key)?.pem();
        let issuer = Issuer::new(authority, authority_key);
        let sign = |name: &str| {
            let (key, mut own) = (KeyPair::generate()?, CertificateParams::new([name.to_owned()])?);
            own.distinguished_name.push(DnType::CommonName, name);
            let certificate = own.signed_by(&key, &issuer)?.pem();
            Ok::<_, rcgen::Error>(Certificates {
                authority: pem.clone(),
                certificate,
                key: key.serialize_pem(),
            })
        };
        Ok((sign(Certificates::NAME)?, sign(TICKET_NAME)?))
    };
    let (own, for_tickets) = make().map_err(|error: rcgen::Error| {
        io::Error::other(format!("cannot make the job's certificates: {error}"))
    })?;
    for_tickets.write(&dir.ticket_certificates())?;
    own.write(&dir.certificates()).map(|()| own)
}
