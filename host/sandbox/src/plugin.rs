//! A plugin's bytes, and where they come from.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sha2::{Digest, Sha256};

/// A component made from Python takes about 18 MB.
pub(crate) const MAX_PLUGIN_BYTES: u64 = 128 << 20;

const BUNDLED: [(&str, &[u8]); 3] = [
    ("sgd", include_bytes!("../../../plugins/built/sgd.wasm")),
    ("adagrad", include_bytes!("../../../plugins/built/adagrad.wasm")),
    ("adam", include_bytes!("../../../plugins/built/adam.wasm")),
];

#[derive(Debug, thiserror::Error)]
#[error("plugin `{plugin}` cannot be loaded: {reason}")]
pub struct LoadError {
    pub(crate) plugin: String,
    pub(crate) reason: String,
}

/// A component that has not been looked into yet.
#[derive(Clone)]
pub struct Plugin {
    name: String,
    bytes: Cow<'static, [u8]>,
}

impl Plugin {
    pub fn bundled(name: &str) -> Option<Self> {
        let (_, bytes) = BUNDLED.iter().find(|(bundled, _)| *bundled == name)?;
        Some(Self { name: name.to_owned(), bytes: Cow::Borrowed(bytes) })
    }

    pub fn bundled_names() -> impl Iterator<Item = &'static str> {
        BUNDLED.iter().map(|(name, _)| *name)
    }

    /// `name` is what messages call the plugin.
    pub fn read(name: &str, path: &Path) -> Result<Self, LoadError> {
        let read = || {
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_PLUGIN_BYTES + 1).read_to_end(&mut bytes)?;
            if bytes.len() as u64 > MAX_PLUGIN_BYTES {
                return Err(io::Error::other(format!(
                    "larger than {} MiB",
                    MAX_PLUGIN_BYTES >> 20
                )));
            }
            Ok(Self { name: name.to_owned(), bytes: Cow::Owned(bytes) })
        };
        read().map_err(|error| LoadError {
            plugin: name.to_owned(),
            reason: format!("{}: {error}", path.display()),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// `sha256:` and 64 hexadecimal digits.
    pub fn digest(&self) -> String {
        format!("sha256:{}", hex::encode(Sha256::digest(&self.bytes)))
    }

    pub(crate) fn refuse(&self, reason: impl ToString) -> LoadError {
        LoadError { plugin: self.name.clone(), reason: reason.to_string() }
    }
}
