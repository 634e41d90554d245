//! Encodes the fields of calls and answers.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use capnp::{Error, Result};
use sateen_protocol::Malformed;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) fn malformed(Malformed(why): Malformed) -> Error {
    Error::failed(why)
}

pub(crate) fn read_path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

pub(crate) fn pack(value: &(impl Serialize + ?Sized)) -> Result<Vec<u8>> {
    sateen_protocol::pack(value).map_err(malformed)
}

pub(crate) fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    sateen_protocol::unpack(bytes).map_err(malformed)
}

pub(crate) fn json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Error::failed(error.to_string()))
}

pub(crate) fn read_json<T: DeserializeOwned>(text: capnp::text::Reader<'_>) -> Result<T> {
    // Serde's own message could quote a secret.
    serde_json::from_slice(text.as_bytes()).map_err(|_| Error::failed("the JSON is wrong".into()))
}

#[cfg(test)]
mod properties;
