//! Calls a master. The methods are described on [`crate::MasterService`].

use std::io;
use std::path::Path;
use std::rc::Rc;

use sateen_credentials::Credentials;
use sateen_job_folder::JobDir;
use sateen_model::{
    Applicant, Command, ContainerId, Epoch, LaunchId, News, Reading, Refusal, Seen, ShardMap,
};
use sateen_protocol::pack;
use serde::de::DeserializeOwned;

use super::Call;
use crate::codec::json;
use crate::outcome::{call, lost, unpacked};
use crate::sateen_capnp::master;
use crate::transport::{Connection, connect, connect_over};
use crate::{CallError, Notice, StoreStub, Tunnel, Way, Welcome};

type Result<T> = std::result::Result<T, CallError>;

/// A connection to a master. Calls have no time limit, but fail once another master takes over.
pub struct MasterStub {
    client: master::Client,
    connection: Rc<Connection>,
    way: Way,
    address: String,
}

impl MasterStub {
    /// Connects to the job's current master, whose address is in the job's folder.
    pub async fn connect(job: &JobDir) -> Result<Self> {
        Self::connect_by(&Way::Folder(job.clone())).await
    }

    pub async fn connect_by(way: &Way) -> Result<Self> {
        Self::present(way.clone(), way.credentials()).await
    }

    /// As [`Self::connect`], with the token that commands need.
    pub async fn connect_to_command(job: &JobDir) -> Result<Self> {
        Self::present(Way::Folder(job.clone()), job.master_credentials()).await
    }

    /// As [`Self::connect_to_command`], from outside the job's cluster.
    pub async fn over(tunnel: impl Tunnel, job: &JobDir) -> Result<Self> {
        let credentials =
            job.master_credentials().map_err(|error| Refusal::Failed(error.to_string()))?;
        let connected = connect_over(tunnel, &credentials).await;
        let (client, connection) = connected.map_err(|error| CallError::Lost(error.to_string()))?;
        Ok(Self { client, connection, way: Way::Folder(job.clone()), address: String::new() })
    }

    async fn present(way: Way, credentials: io::Result<Credentials>) -> Result<Self> {
        let address = way.master_address().ok_or_else(|| way.absence())?;
        let credentials = credentials.map_err(|error| Refusal::Failed(error.to_string()))?;
        match way.unless_replaced(&address, connect(&address, &credentials)).await {
            Ok((client, connection)) => {
                way.note_contact();
                Ok(Self { client, connection, way, address })
            }
            Err(error) => Err(way.judge(&address, error).await),
        }
    }

    /// Returns when the master has closed the connection, or has died.
    pub async fn closed(&self) {
        self.connection.closed().await;
    }

    async fn await_answer<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.way.unless_replaced(&self.address, call).await
    }

    async fn ask<T: DeserializeOwned>(&self, asked: Call) -> Result<T> {
        let mut request = self.client.ask_request();
        request.get().set_call(&pack(&asked)?);
        self.await_answer(call(request, unpacked)).await
    }

    pub async fn join(&self, instance: Option<(&str, u32)>) -> Result<Welcome> {
        self.ask(Call::Join(instance.map(|(group, id)| (group.into(), id)))).await
    }

    pub async fn attach(&self, id: &ContainerId, applicant: &Applicant) -> Result<Welcome> {
        self.ask(Call::Attach(id.clone(), applicant.clone())).await
    }

    pub async fn shard_map(&self, caller: &LaunchId, after: Epoch) -> Result<ShardMap> {
        self.ask(Call::ShardMap(caller.clone(), after)).await
    }

    pub async fn report(&self, metrics: &[(String, f64)], durably: bool) -> Result<()> {
        self.ask(Call::Report(metrics.to_vec(), durably)).await
    }

    pub async fn beat(&self, caller: &LaunchId) -> Result<()> {
        self.ask(Call::Beat(caller.clone())).await
    }

    pub async fn read(&self, caller: &LaunchId, reading: Reading) -> Result<()> {
        self.ask(Call::Read(caller.clone(), reading)).await
    }

    pub async fn status(&self) -> Result<String> {
        self.ask(Call::Status).await
    }

    pub async fn tell(&self, caller: &LaunchId, notice: &Notice) -> Result<()> {
        self.ask(Call::Tell(caller.clone(), notice.clone())).await
    }

    pub async fn keep_instances(&self, caller: &LaunchId, why: &str) -> Result<u32> {
        self.ask(Call::KeepInstances(caller.clone(), why.into())).await
    }

    pub async fn save(&self, caller: &LaunchId, folder: Option<&Path>, id: u64) -> Result<String> {
        self.ask(Call::Save(caller.clone(), folder.map(Into::into), id)).await
    }

    pub async fn listen(&self, caller: &LaunchId, seen: &Seen) -> Result<News> {
        self.ask(Call::Listen(caller.clone(), seen.clone())).await
    }

    pub async fn store(&self) -> Result<StoreStub> {
        let client = call(self.client.store_request(), |hosted| hosted.get_store());
        Ok(StoreStub {
            client: self.await_answer(client).await?,
            connection: self.connection.clone(),
            master: (self.way.clone(), self.address.clone()),
        })
    }

    pub async fn command(&self, id: u64, command: &Command) -> Result<String> {
        let mut request = self.client.command_request();
        request.get().set_request(id);
        request.get().set_json(json(command).map_err(lost)?);
        self.await_answer(call(request, |line| Ok(line.get_value()?.to_string()?))).await
    }
}
