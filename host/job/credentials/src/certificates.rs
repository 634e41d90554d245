//! The certificates of a job that spans machines.

use std::path::Path;
use std::{fmt, fs, io};

use sateen_machine::{at_path, write_atomically};
use serde::{Deserialize, Serialize};

/// TLS files in PEM. A job's processes all show one certificate, signed by the job's CA. Tickets have
/// another, with which nobody can pose as one of those.
#[derive(Serialize, Deserialize)]
pub struct Certificates {
    pub authority: String,
    pub certificate: String,
    pub key: String,
}

impl Certificates {
    /// The certificate's fixed name. Addresses change with each pod, and the CA is the job's own.
    pub const NAME: &str = "sateen";
    const FILES: [&str; 3] = ["ca.crt", "tls.crt", "tls.key"];

    /// Each file's name and its PEM text.
    pub fn files(&self) -> impl Iterator<Item = (&str, &str)> {
        Self::FILES.into_iter().zip([&*self.authority, &self.certificate, &self.key])
    }

    /// `None` if there is no such folder.
    pub fn read(folder: &Path) -> io::Result<Option<Self>> {
        if folder.symlink_metadata().is_err_and(|it| it.kind() == io::ErrorKind::NotFound) {
            return Ok(None);
        }
        let [authority, certificate, key] = Self::FILES
            .map(|name| folder.join(name))
            .map(|path| fs::read_to_string(&path).map_err(at_path(&path)));
        Ok(Some(Self { authority: authority?, certificate: certificate?, key: key? }))
    }

    pub fn write(&self, folder: &Path) -> io::Result<()> {
        fs::create_dir_all(folder).map_err(at_path(folder))?;
        self.files()
            .try_for_each(|(name, pem)| write_atomically(&folder.join(name), pem.as_bytes()))
    }
}

impl fmt::Debug for Certificates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Certificates(…)")
    }
}
