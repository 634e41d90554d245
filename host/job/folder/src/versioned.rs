//! The files of a job's state: JSON with a format version, replaced whole.

use std::io;
use std::path::Path;

use sateen_machine::{at_path, write_atomically};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The version of every file in a job's state folder.
const FORMAT: u64 = 1;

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
