//! What a process needs to reach a job without the job's folder.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use sateen_machine::{at_path, write_atomically};
use sateen_model::TicketDigest;
use sateen_spec::Terms;
use serde::{Deserialize, Serialize};

use crate::{Credentials, Token};

/// Enough for the addresses of the most servers.
const MAX_BYTES: u64 = 1 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Ticket {
    pub job: Terms,
    /// Where the job's processes were when the ticket was issued. Any server can tell where the
    /// master is now.
    pub master: String,
    pub servers: Vec<String>,
    pub credentials: Credentials,
}

impl Ticket {
    pub fn read(path: &Path) -> io::Result<Self> {
        let file = BufReader::new(File::open(path).map_err(at_path(path))?.take(MAX_BYTES));
        // The parser's message could quote a secret of whatever file this is.
        serde_json::from_reader(file).map_err(|_| {
            let why = "this is not a whole ticket; `sateen ticket JOB FILE` writes one";
            at_path(path)(io::Error::new(io::ErrorKind::InvalidData, why))
        })
    }

    /// Writes the ticket to a file that only its owner can read.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        write_atomically(path, &serde_json::to_vec_pretty(self)?)
    }

    pub fn digest(&self) -> TicketDigest {
        Token::digest(self.credentials.token.bytes())
    }
}
