//! The secret that every connection of a job presents.

use std::path::Path;
use std::{fmt, fs, io};

use sateen_machine::{at_path, write_atomically};
use sateen_model::TicketDigest;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

#[derive(Clone, Serialize, Deserialize)]
pub struct Token(#[serde(with = "hex")] [u8; Self::BYTES]);

impl Token {
    pub const BYTES: usize = 32;

    pub fn generate() -> io::Result<Self> {
        let mut bytes = [0; Self::BYTES];
        getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(Self(bytes))
    }

    pub fn read(path: &Path) -> io::Result<Self> {
        let mut bytes = [0; Self::BYTES];
        let text = fs::read_to_string(path).map_err(at_path(path))?;
        hex::decode_to_slice(text.trim(), &mut bytes).map_err(|_| {
            at_path(path)(io::Error::other("not a token, which is 64 hexadecimal digits"))
        })?;
        Ok(Self(bytes))
    }

    /// Writes the token to a file that only its owner can read.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        write_atomically(path, self.text().as_bytes())
    }

    /// The token in hexadecimal, as its file holds it.
    pub fn text(&self) -> String {
        hex::encode(self.0)
    }

    /// What a job keeps of a ticket whose token has these bytes.
    pub fn digest(bytes: &[u8; Self::BYTES]) -> TicketDigest {
        Sha256::digest(bytes).into()
    }

    pub fn bytes(&self) -> &[u8; Self::BYTES] {
        &self.0
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(…)")
    }
}
