//! Notes: named texts that trainers keep with a model.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::Refusal;

/// The size limit of all of a job's notes with their names, since they travel in one message.
const MAX_BYTES: usize = 4 << 20;

/// A compare-and-swap of a note: it is replaced unless it has changed since its writer read it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NoteChange {
    pub name: String,
    pub text: String,
    /// The hash of the text that was read, since the old and new texts might not fit one message.
    seen: Option<u128>,
}

impl NoteChange {
    pub fn new(name: &str, seen: Option<&str>, text: &str) -> Result<Self, Refusal> {
        let change = Self { name: name.into(), text: text.into(), seen: seen.map(hash) };
        change.check_room(0).map(|()| change)
    }

    /// Whether the note is still as its writer read it.
    pub fn follows(&self, current: Option<&str>) -> bool {
        self.seen == current.map(hash)
    }

    /// Refuses a note that does not fit beside `other_bytes` of other notes.
    pub fn check_room(&self, other_bytes: usize) -> Result<(), Refusal> {
        if other_bytes + self.name.len() + self.text.len() <= MAX_BYTES {
            return Ok(());
        }
        Err(Refusal::Invalid(format!("a job's notes can have {} MiB in all", MAX_BYTES >> 20)))
    }
}

fn hash(text: &str) -> u128 {
    xxh3_128(text.as_bytes())
}
