//! A connection to a server, and the calls that it carries.

use std::borrow::Cow;

use sateen_model::{
    Answer, Append, Appended, Bulk, Closing, Epoch, Fed, Feed, Parameter, Query, Refusal, Reply,
    Report, Request, ServerId, ServerState, ShardChanges, ShardId, ShardMap,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Answered, Frame, Malformed};

#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// There was no answer, so the request may or may not have been carried out.
    #[error("{0}")]
    Lost(String),
}

impl From<Malformed> for CallError {
    fn from(Malformed(why): Malformed) -> Self {
        Self::Lost(why)
    }
}

impl From<CallError> for sateen_model::Error {
    fn from(error: CallError) -> Self {
        Self::failed(error)
    }
}

type Result<T> = std::result::Result<T, CallError>;

/// A call that is no frame and no append. The method of [`Link`] with the same name describes it.
#[derive(Debug, Serialize, Deserialize)]
pub enum Call<'a> {
    Declare(Cow<'a, Parameter>, Cow<'a, [ShardId]>),
    Ask(Cow<'a, Request>),
    Query(Cow<'a, Query>),
    Feed(Cow<'a, Feed>),
    /// The next piece of a parked answer to [`Self::Feed`], by its number and an offset.
    Parked(u64, u64),
    Exchange(Cow<'a, ShardMap>),
    Close(Cow<'a, Closing>, Cow<'a, [ShardId]>),
    Report(Epoch, Option<Cow<'a, ServerState>>),
}

impl Call<'_> {
    /// Whether only a master or a server ever makes this call.
    pub fn is_for_members(&self) -> bool {
        match self {
            Self::Declare(..) | Self::Query(_) | Self::Exchange(_) => false,
            Self::Feed(_) | Self::Parked(..) => false,
            Self::Ask(request) => request.is_for_masters(),
            Self::Close(..) | Self::Report(..) => true,
        }
    }
}

/// A connection to a server. Every call can be repeated, and none has a time limit of its own.
///
/// A call about shards that the server does not own is refused as stale. A change is answered once
/// every replica has it.
#[allow(async_fn_in_trait, reason = "a link stays on one thread, so no future needs to be Send")]
pub trait Link: 'static {
    /// Makes a call whose answer is a packed `T`.
    async fn call<T: DeserializeOwned>(&self, call: &Call<'_>) -> Result<T>;

    /// Sends a frame. `read` gets the answer, and the pulled values where they have arrived.
    async fn send<T>(
        &self,
        frame: &Frame<'_>,
        read: impl FnOnce(Answered, &[u8]) -> T,
    ) -> Result<T>;

    /// Appends to replicated logs. An extent is `None` if its sender has another shard map.
    async fn append(&self, from: ServerId, to: ServerId, appends: &[Append]) -> Result<Appended>;

    /// Creates a parameter, or checks it against the one of that name. Returns the number of its
    /// rows or slices in `shards`.
    async fn declare(&self, parameter: &Parameter, shards: &[ShardId]) -> Result<u64> {
        self.call(&Call::Declare(Cow::Borrowed(parameter), shards.into())).await
    }

    /// Asks the roster, which this server must own.
    async fn ask(&self, request: &Request) -> Result<Reply> {
        self.call(&Call::Ask(Cow::Borrowed(request))).await
    }

    async fn query(&self, query: &Query) -> Result<Answer> {
        self.call(&Call::Query(Cow::Borrowed(query))).await
    }

    /// What a follower lacks of some shards.
    async fn feed(&self, request: &Feed) -> Result<Vec<ShardChanges>> {
        let (number, bytes) = match self.call(&Call::Feed(Cow::Borrowed(request))).await? {
            Fed::Whole(changes) => return Ok(changes),
            Fed::Parked { number, bytes } => (number, bytes),
        };
        let mut packed = Vec::new();
        while (packed.len() as u64) < bytes {
            let piece: Bulk<u8> = self.call(&Call::Parked(number, packed.len() as u64)).await?;
            packed.extend_from_slice(&piece);
        }
        Ok(unpack(&packed)?)
    }

    /// Installs `map` if it is the later one. Otherwise returns the server's own, if that is later.
    async fn exchange(&self, map: &ShardMap) -> Result<Option<ShardMap>> {
        self.call(&Call::Exchange(Cow::Borrowed(map))).await
    }

    /// Applies a step or an amendment that the roster has closed.
    async fn close(&self, closing: &Closing, shards: &[ShardId]) -> Result<()> {
        self.call(&Call::Close(Cow::Borrowed(closing), shards.into())).await
    }

    /// Long-polls the server's report: returns once its state differs from `seen`, or soon anyway.
    async fn report(&self, master: Epoch, seen: Option<&ServerState>) -> Result<Report> {
        self.call(&Call::Report(master, seen.map(Cow::Borrowed))).await
    }
}

/// Encodes a value with postcard.
pub fn pack(value: &(impl Serialize + ?Sized)) -> std::result::Result<Vec<u8>, Malformed> {
    postcard::to_stdvec(value).map_err(|error| Malformed(error.to_string()))
}

pub fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> std::result::Result<T, Malformed> {
    postcard::from_bytes(bytes).map_err(|error| Malformed(format!("a field is wrong: {error}")))
}
