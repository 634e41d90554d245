//! Calls a parameter server. The methods are described on [`crate::ServerService`].

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use sateen_credentials::Credentials;
use sateen_model::{
    Answer, Append, Appended, Closing, Epoch, Parameter, Part, Position, Query, Reply, Report,
    Request, ServerId, ServerState, ShardId, ShardMap, Stamp,
};
use serde::de::DeserializeOwned;

use super::Call;
use crate::codec::{json, pack, read_json, read_values, write_parcel, write_stamp};
use crate::outcome::{call, unpacked};
use crate::sateen_capnp::{frozen, hold, server};
use crate::transport::{Connection, connect};
use crate::{CallError, Increments, Order, Parcel};

type Result<T> = std::result::Result<T, CallError>;

/// A connection to a server, which clones share. Calls have no time limit of their own.
#[derive(Clone)]
pub struct ServerStub {
    client: server::Client,
    connection: Rc<Connection>,
}

impl ServerStub {
    pub async fn connect(address: &str, credentials: &Credentials) -> Result<Self> {
        let (client, connection) = connect(address, credentials).await?;
        Ok(Self { client, connection })
    }

    pub(crate) fn shares_connection_with(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.connection, &other.connection)
    }

    async fn call<T: DeserializeOwned>(&self, made: Call) -> Result<T> {
        let mut request = self.client.ask_request();
        request.get().set_call(&pack(&made)?);
        call(request, unpacked).await
    }

    pub async fn declare(&self, parameter: &Parameter, shards: &[ShardId]) -> Result<u64> {
        self.call(Call::Declare(parameter.clone(), shards.into())).await
    }

    pub async fn initialize(&self, parcel: &Parcel<&Part>) -> Result<()> {
        let mut request = self.client.initialize_request();
        write_parcel(request.get().init_parcel(), parcel)?;
        call(request, |_| Ok(())).await
    }

    pub async fn pull(&self, parcel: &Parcel<&Part>) -> Result<Vec<f32>> {
        let mut request = self.client.pull_request();
        write_parcel(request.get().init_parcel(), parcel)?;
        call(request, |pulled| read_values(pulled.get_value()?, parcel.precision)).await
    }

    pub async fn push(&self, parcel: &Parcel<&Part>, stamp: Stamp) -> Result<u64> {
        let mut request = self.client.push_request();
        write_stamp(request.get().init_stamp(), stamp);
        write_parcel(request.get().init_parcel(), parcel)?;
        call(request, |count| Ok(count.get_value())).await
    }

    pub async fn reserve(&self, parcel: &Parcel<&Part>, stamp: Stamp) -> Result<u64> {
        let mut request = self.client.reserve_request();
        write_stamp(request.get().init_stamp(), stamp);
        write_parcel(request.get().init_parcel(), parcel)?;
        call(request, |count| Ok(count.get_value())).await
    }

    pub async fn ask(&self, request: &Request) -> Result<Reply> {
        self.call(Call::Ask(request.clone())).await
    }

    pub async fn query(&self, query: &Query) -> Result<Answer> {
        self.call(Call::Query(query.clone())).await
    }

    pub async fn exchange(&self, map: &ShardMap) -> Result<Option<ShardMap>> {
        self.call(Call::Exchange(map.clone())).await
    }

    pub async fn close(&self, closing: &Closing, shards: &[ShardId]) -> Result<()> {
        self.call(Call::Close(closing.clone(), shards.into())).await
    }

    pub async fn append(&self, [from, to]: [ServerId; 2], appends: &[Append]) -> Result<Appended> {
        let mut request = self.client.append_request();
        request.get().set_from(from.0);
        request.get().set_to(to.0);
        request.get().set_appends(&pack(appends)?);
        let mut bytes = request.get().init_bytes(appends.len() as u32);
        appends.iter().zip(0..).for_each(|(append, place)| bytes.set(place, &append.bytes));
        call(request, unpacked).await
    }

    pub async fn report(&self, master: Epoch, seen: Option<&ServerState>) -> Result<Report> {
        self.call(Call::Report(master, seen.cloned())).await
    }

    pub async fn order<T: DeserializeOwned>(&self, master: Epoch, order: &Order) -> Result<T> {
        let mut request = self.client.order_request();
        request.get().set_master(master.0);
        request.get().set_json(json(order)?);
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
