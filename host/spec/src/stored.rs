//! The files of a job's state: JSON with a format version, replaced whole.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use sateen_model::{Lineage, Position};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Job, Plugins, replace_with};

/// The version of every file in a job's state folder.
const FORMAT: u64 = 1;

/// What is wanted of a job, stored before anything is started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredJob {
    pub job: Job,
    /// 0 in a job without servers.
    pub shards: u32,
    pub plugins: Plugins,
    /// The checkpoint that the servers start from.
    pub resume: Option<PathBuf>,
    /// Where it goes on from. `trainers` is empty if they all do so from the same step.
    pub start: Position,
    /// The sum of the update counts that the servers begin with.
    pub start_updates: u64,
    /// The parameters of that checkpoint that get another name, or with `None` are left out.
    #[serde(default)]
    pub renamed: BTreeMap<String, Option<String>>,
    /// This run, and those that it continues.
    #[serde(default)]
    pub lineage: Lineage,
}

/// Adds the path to an I/O error's message.
pub fn at_path(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Readers see the old content or the new, never a part, and so it is after a crash. Only the owner
/// can read the file. It waits for the disk.
pub fn write_atomically(path: &Path, content: &[u8]) -> io::Result<()> {
    replace_with(path, |file| file.write_all(content)).map_err(at_path(path))
}

pub fn write_versioned<T: Serialize>(path: &Path, content: &T) -> io::Result<()> {
    #[derive(Serialize)]
    struct Versioned<'a, T> {
        format: u64,
        content: &'a T,
    }
    let json = serde_json::to_vec_pretty(&Versioned { format: FORMAT, content });
    write_atomically(path, &json.map_err(|error| at_path(path)(error.into()))?)
}

pub fn read_versioned<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u64,
        content: serde_json::Value,
    }
    let read = || {
        let Versioned { format, content } = serde_json::from_slice(&std::fs::read(path)?)?;
        if format != FORMAT {
            return Err(io::Error::other(format!("format {format} needs a newer Sateen")));
        }
        Ok(serde_json::from_value(content)?)
    };
    read().map_err(at_path(path))
}
