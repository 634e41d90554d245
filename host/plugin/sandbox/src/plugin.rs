//! A plugin's bytes, and where they come from.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sateen_model::{Role, suggest};
use sha2::{Digest, Sha256};

/// The size limit of a plugin. A component made from Python takes about 18 MB.
pub(crate) const MAX_PLUGIN_BYTES: u64 = 128 << 20;

macro_rules! bundle {
    ($role:ident, $name:literal) => {
        (Role::$role, $name, include_bytes!(concat!("../../../../plugins/built/", $name, ".wasm")))
    };
}

const BUNDLED: [(Role, &str, &[u8]); 14] = [
    bundle!(Optimizer, "sgd"),
    bundle!(Optimizer, "adagrad"),
    bundle!(Optimizer, "rowwise-adagrad"),
    bundle!(Optimizer, "adam"),
    bundle!(Optimizer, "adamw"),
    bundle!(Optimizer, "rmsprop"),
    bundle!(Optimizer, "ftrl"),
    bundle!(Optimizer, "lion"),
    bundle!(Placement, "pack"),
    bundle!(Placement, "spread"),
    bundle!(Placement, "prefer"),
    bundle!(Handler, "abort-on-timeout"),
    bundle!(Handler, "autoscale"),
    bundle!(Handler, "circuit-breaker"),
];

#[derive(Debug, thiserror::Error)]
#[error("plugin `{plugin}` cannot be loaded: {reason}")]
pub struct LoadError {
    pub(crate) plugin: String,
    pub(crate) reason: String,
}

/// A component's bytes, not yet compiled or checked.
#[derive(Clone)]
pub struct Plugin {
    name: String,
    bytes: Cow<'static, [u8]>,
}

impl Plugin {
    pub fn new(name: &str, bytes: Vec<u8>) -> Self {
        Self { name: name.to_owned(), bytes: Cow::Owned(bytes) }
    }

    /// If `name` is `FILE.py` or `FILE.py:FUNCTION`, the file, and the function or nothing.
    pub fn python_file(name: &str) -> Option<(&str, &str)> {
        let named = name.rsplit_once(':').filter(|(_, function)| !function.contains(['/', '.']));
        Some(named.unwrap_or((name, ""))).filter(|(file, _)| file.ends_with(".py"))
    }

    pub fn bundled(name: &str) -> Option<Self> {
        let (_, _, bytes) = BUNDLED.iter().find(|(_, bundled, _)| *bundled == name)?;
        Some(Self { name: name.to_owned(), bytes: Cow::Borrowed(bytes) })
    }

    pub fn bundled_names(role: Role) -> impl Iterator<Item = &'static str> {
        BUNDLED.iter().filter(move |(own, ..)| *own == role).map(|(_, name, _)| *name)
    }

    /// Finds a bundled plugin of one of `roles`, or the component at a path relative to `folder`.
    pub fn find(name: &str, folder: &Path, roles: &[Role]) -> Result<Self, String> {
        if name.contains('/') || name.ends_with(".wasm") || Self::python_file(name).is_some() {
            return Self::read(name, &folder.join(name)).map_err(|error| error.to_string());
        }
        let fitting = || roles.iter().flat_map(|&role| Self::bundled_names(role));
        Self::bundled(name).filter(|_| fitting().any(|known| known == name)).ok_or_else(|| {
            let hint = suggest(name, fitting());
            match (BUNDLED.iter().find(|(_, own, _)| *own == name), roles) {
                (Some((role, ..)), [wanted, ..]) => {
                    format!(
                        "plugin `{name}` is {}, not {}; {hint}",
                        role.described(),
                        wanted.described()
                    )
                }
                _ => format!(
                    "no plugin `{name}` is bundled, and it is no path to a .wasm or .py file; {hint}"
                ),
            }
        })
    }

    /// `name` is what messages call the plugin.
    pub fn read(name: &str, path: &Path) -> Result<Self, LoadError> {
        let read = || {
            // Opening a pipe would wait for its writer.
            let about = path.metadata()?;
            if !about.is_file() {
                return Err(io::Error::other("it is not a file"));
            }
            if about.len() > MAX_PLUGIN_BYTES {
                let most = MAX_PLUGIN_BYTES >> 20;
                return Err(io::Error::other(format!("a plugin can have at most {most} MiB")));
            }
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_PLUGIN_BYTES).read_to_end(&mut bytes)?;
            if Self::python_file(name).is_some() && !bytes.starts_with(b"\0asm") {
                return Err(io::Error::other(
                    "a job runs no Python, so give it the .wasm file that `sateen plugin build` makes",
                ));
            }
            Ok(Self::new(name, bytes))
        };
        read().map_err(|error| LoadError {
            plugin: name.to_owned(),
            reason: format!("{}: {error}", path.display()),
        })
    }

    /// Reads a job's own copy of a plugin, which must still have its digest.
    pub fn read_kept(name: &str, path: &Path, digest: &str) -> Result<Self, LoadError> {
        let plugin = Self::read(name, path)?;
        match plugin.digest() == digest {
            true => Ok(plugin),
            false => Err(plugin.refuse(format!("{} was altered", path.display()))),
        }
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
