//! What `sateen send` carries.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Refusal;

const MAX_NAME_BYTES: usize = 256;
const MAX_VALUES: usize = 256;
const MAX_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub name: String,
    pub values: BTreeMap<String, String>,
}

impl Message {
    pub fn check(&self) -> Result<(), Refusal> {
        let bytes: usize = self.values.iter().map(|(key, value)| key.len() + value.len()).sum();
        let named = (1..=MAX_NAME_BYTES).contains(&self.name.len());
        if named && self.values.len() <= MAX_VALUES && bytes <= MAX_BYTES {
            return Ok(());
        }
        Err(Refusal::Invalid(format!(
            "a message has a name of 1 to {MAX_NAME_BYTES} bytes, and up to {MAX_VALUES} values of {} KiB in all",
            MAX_BYTES >> 10
        )))
    }
}
