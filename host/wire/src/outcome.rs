//! The envelope of every answer: a result or a refusal.

use capnp::capability::{Request, Results};
use capnp::traits::{Owned, Pipelined};
use sateen_model::Refusal;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::{pack, unpack};
use crate::sateen_capnp::{bytes, count, outcome, refusal, words};

#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// There was no answer, so the request may or may not have been carried out.
    #[error("{0}")]
    Lost(String),
}

impl From<capnp::Error> for CallError {
    fn from(error: capnp::Error) -> Self {
        match error.kind {
            capnp::ErrorKind::Disconnected | capnp::ErrorKind::PrematureEndOfFile => {
                Self::Lost("the connection was closed".into())
            }
            _ => Self::Lost(error.to_string()),
        }
    }
}

impl From<CallError> for sateen_model::Error {
    fn from(error: CallError) -> Self {
        Self::failed(error)
    }
}

/// Sends `request`, and decodes its result with `read`.
pub(crate) async fn call<P: Owned, T: Owned + Pipelined + Unpin + 'static, V>(
    request: Request<P, outcome::Owned<T>>,
    read: impl FnOnce(T::Reader<'_>) -> capnp::Result<V>,
) -> Result<V, CallError>
where
    T::Pipeline: capnp::capability::FromTypelessPipeline,
{
    let response = request.send().promise.await?;
    match response.get()?.which().map_err(capnp::Error::from)? {
        outcome::Done(done) => Ok(read(done?)?),
        outcome::Refused(refused) => Err(read_refusal(refused?)?.into()),
    }
}

/// Answers a call, encoding its result with `write`.
pub(crate) fn answer<T: Owned + 'static, V>(
    mut results: Results<outcome::Owned<T>>,
    outcome: Result<V, Refusal>,
    write: impl FnOnce(outcome::Builder<'_, T>, V) -> capnp::Result<()>,
) -> capnp::Result<()> {
    match outcome {
        Ok(value) => write(results.get(), value),
        Err(refusal) => {
            let mut refused = results.get().init_refused();
            match refusal {
                Refusal::StaleMap => refused.set_stale_map(()),
                Refusal::Invalid(message) => refused.set_invalid(message),
                Refusal::Fenced(message) => refused.set_fenced(message),
                Refusal::Full(message) => refused.set_full(message),
                Refusal::Failed(message) => refused.set_failed(message),
            }
            Ok(())
        }
    }
}

/// Encodes an empty result for [`answer`]. An outcome is `done` unless it is set otherwise.
pub(crate) fn nothing<T: Owned>(_: outcome::Builder<'_, T>, (): ()) -> capnp::Result<()> {
    Ok(())
}

/// Encodes a number for [`answer`].
pub(crate) fn number(to: outcome::Builder<'_, count::Owned>, value: u64) -> capnp::Result<()> {
    to.init_done().set_value(value);
    Ok(())
}

/// Encodes a string for [`answer`].
pub(crate) fn text(to: outcome::Builder<'_, words::Owned>, value: String) -> capnp::Result<()> {
    to.init_done().set_value(value);
    Ok(())
}

/// Encodes raw bytes for [`answer`].
pub(crate) fn data(to: outcome::Builder<'_, bytes::Owned>, value: Vec<u8>) -> capnp::Result<()> {
    to.init_done().set_value(&value);
    Ok(())
}

/// Encodes a value with postcard, for [`answer`].
pub(crate) fn packed(
    to: outcome::Builder<'_, bytes::Owned>,
    value: impl Serialize,
) -> capnp::Result<()> {
    data(to, pack(&value)?)
}

/// Decodes a value with postcard, for [`call`].
pub(crate) fn unpacked<T: DeserializeOwned>(from: bytes::Reader<'_>) -> capnp::Result<T> {
    unpack(from.get_value()?)
}

fn read_refusal(from: refusal::Reader<'_>) -> capnp::Result<Refusal> {
    Ok(match from.which()? {
        refusal::StaleMap(()) => Refusal::StaleMap,
        refusal::Invalid(message) => Refusal::Invalid(message?.to_string()?),
        refusal::Fenced(message) => Refusal::Fenced(message?.to_string()?),
        refusal::Full(message) => Refusal::Full(message?.to_string()?),
        refusal::Failed(message) => Refusal::Failed(message?.to_string()?),
    })
}
