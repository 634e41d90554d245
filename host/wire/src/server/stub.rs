//! Calls a parameter server. [`Link`] and [`crate::ServerService`] describe the methods.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use sateen_credentials::Credentials;
use sateen_model::{Append, Appended, Epoch, Position, ServerId, ShardId};
use sateen_protocol::{Answered, Call, Frame, Link, pack};
use serde::de::DeserializeOwned;

use super::AppendsHead;
use crate::codec::{json, read_json, unpack};
use crate::outcome::{call, lost, unpacked};
use crate::sateen_capnp::{frozen, hold, server};
use crate::transport::{Connection, connect};
use crate::{CallError, Increments, Order};

type Result<T> = std::result::Result<T, CallError>;

/// A connection to a server, which clones share. Calls have no time limit of their own.
#[derive(Clone)]
pub struct ServerStub {
    client: server::Client,
    _connection: Rc<Connection>,
}

impl Link for ServerStub {
    async fn call<T: DeserializeOwned>(&self, made: &Call<'_>) -> Result<T> {
        let mut request = self.client.ask_request();
        request.get().set_call(&pack(made)?);
        call(request, unpacked).await
    }

    async fn send<T>(
        &self,
        frame: &Frame<'_>,
        read: impl FnOnce(Answered, &[u8]) -> T,
    ) -> Result<T> {
        self.send_bytes(&pack(&frame.head)?, (frame.bulk_len(), |to| frame.write_bulk(to)), read)
            .await
    }

    async fn append(&self, from: ServerId, to: ServerId, appends: &[Append]) -> Result<Appended> {
        let head: AppendsHead<_> =
            ([from, to], appends.iter().map(|it| (it, it.bytes.len())).collect());
        let mut request = self.client.append_request();
        let mut frame = request.get().init_frame();
        frame.set_head(&pack(&head)?);
        let mut bulk = frame.init_bulk(head.1.iter().map(|(_, len)| *len as u32).sum());
        for Append { bytes, .. } in appends {
            bulk.split_off_mut(..bytes.len()).unwrap_or_default().copy_from_slice(bytes);
        }
        call(request, unpacked).await
    }
}

impl ServerStub {
    /// Connects as a master does.
    pub async fn connect(address: &str, credentials: &Credentials) -> Result<Self> {
        connect(address, credentials).await.map(Self::over)
    }

    pub(crate) fn over((client, _connection): (server::Client, Rc<Connection>)) -> Self {
        Self { client, _connection }
    }

    pub async fn find_master(&self) -> Result<String> {
        call(self.client.find_master_request(), |found| Ok(found.get_value()?.to_string()?)).await
    }

    /// Sends a frame's packed `head`, and a bulk of `len` bytes that `write` fills in.
    pub async fn send_bytes<T>(
        &self,
        head: &[u8],
        (len, write): (usize, impl FnOnce(&mut [u8])),
        read: impl FnOnce(Answered, &[u8]) -> T,
    ) -> Result<T> {
        let mut request = self.client.send_request();
        let mut frame = request.get().init_frame();
        frame.set_head(head);
        write(frame.init_bulk(len as u32));
        call(request, |answer| Ok(read(unpack(answer.get_head()?)?, answer.get_bulk()?))).await
    }

    pub async fn order<T: DeserializeOwned>(&self, master: Epoch, order: &Order) -> Result<T> {
        let mut request = self.client.order_request();
        request.get().set_master(master.0);
        request.get().set_json(json(order).map_err(lost)?);
        call(request, |answer| read_json(answer.get_value()?)).await
    }

    pub async fn hold(&self, master: Epoch, step: u64) -> Result<HoldStub> {
        let mut request = self.client.hold_request();
        request.get().set_master(master.0);
        request.get().set_step(step);
        call(request, |held| Ok(HoldStub { step: held.get_step(), client: held.get_hold()? })).await
    }

    pub async fn freeze(
        &self,
        master: Epoch,
        step: u64,
        shards: &[ShardId],
        increments: Option<&Increments>,
    ) -> Result<FrozenStub> {
        let mut request = self.client.freeze_request();
        request.get().set_master(master.0);
        request.get().set_step(step);
        request.get().set_shards(&pack(shards)?);
        request.get().set_increments(&pack(&increments)?);
        call(request, |chilled| chilled.get_frozen().map(FrozenStub)).await
    }
}

/// A hold that pauses the job at a step. Dropping it lets the job go on.
pub struct HoldStub {
    step: u64,
    client: hold::Client,
}

impl HoldStub {
    pub fn step(&self) -> u64 {
        self.step
    }

    pub async fn reach(&self, lease: Option<Duration>) -> Result<Position> {
        let mut request = self.client.reach_request();
        request.get().set_lease(&pack(&lease)?);
        call(request, unpacked).await
    }
}

/// A snapshot of some shards on a server. Dropping it frees the snapshot.
pub struct FrozenStub(frozen::Client);

impl FrozenStub {
    pub async fn save(&self, folder: &Path) -> Result<Vec<u8>> {
        let mut request = self.0.save_request();
        request.get().set_folder(folder.as_os_str().as_bytes());
        call(request, |share| Ok(share.get_value()?.to_vec())).await
    }
}
