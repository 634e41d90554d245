//! The envelope of every answer: a result or a refusal.

use capnp::capability::{Request, Results};
use capnp::traits::{Owned, Pipelined};
use sateen_model::Refusal;
use sateen_protocol::CallError;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::{pack, unpack};
use crate::sateen_capnp::{bytes, outcome, refusal, words};

pub(crate) fn lost(error: capnp::Error) -> CallError {
    match error.kind {
        capnp::ErrorKind::Disconnected | capnp::ErrorKind::PrematureEndOfFile => {
            CallError::Lost("the connection was closed".into())
        }
        _ => CallError::Lost(error.to_string()),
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
    let response = request.send().promise.await.map_err(lost)?;
    let read = || match response.get()?.which()? {
        outcome::Done(done) => read(done?).map(Ok),
        outcome::Refused(refused) => read_refusal(refused?).map(Err),
    };
    Ok(read().map_err(lost)??)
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
