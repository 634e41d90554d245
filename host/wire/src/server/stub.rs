//! Calls a parameter server. The methods are described on [`crate::ServerService`].

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use sateen_model::{
    Epoch, Parameter, ParameterId, Part, Position, Progress, ShardMap, Stamp, Trainer,
};
use sateen_spec::Token;
use serde::de::DeserializeOwned;

use crate::codec::{
    json, read_json, read_progress, read_values, write_map, write_parameter, write_parcel,
    write_progress, write_stamp, write_trainer,
};
use crate::outcome::call;
use crate::sateen_capnp::{hold, server};
use crate::transport::{Connection, connect};
use crate::{CallError, Order, Parcel};

type Result<T> = std::result::Result<T, CallError>;

/// Clones share one connection. Calls have no time limit of their own.
#[derive(Clone)]
pub struct ServerStub {
    client: server::Client,
    connection: Rc<Connection>,
}

impl ServerStub {
    pub async fn connect(address: &str, token: &Token) -> Result<Self> {
        let (client, connection) = connect(address, token).await?;
        Ok(Self { client, connection })
    }

    pub fn shares_connection_with(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.connection, &other.connection)
    }

    pub async fn declare(&self, parameter: &Parameter, by: Option<Trainer>) -> Result<bool> {
        let mut request = self.client.declare_request();
        write_parameter(request.get().init_parameter(), parameter)?;
        if let Some(trainer) = by {
            write_trainer(request.get().init_trainer(), trainer);
        }
        call(request, |flag| Ok(flag.get_value())).await
    }

    pub async fn initialize(&self, parcel: &Parcel<&Part>) -> Result<()> {
        let mut request = self.client.initialize_request();
        write_parcel(request.get().init_parcel(), parcel);
        call(request, |_| Ok(())).await
    }

    pub async fn pull(&self, parcel: &Parcel<&Part>) -> Result<Vec<Vec<f32>>> {
        let mut request = self.client.pull_request();
        write_parcel(request.get().init_parcel(), parcel);
        call(request, |pulled| {
            pulled.get_parts()?.iter().map(|values| read_values(values?)).collect()
        })
        .await
    }

    pub async fn push(&self, parcel: &Parcel<&Part>, stamp: Stamp) -> Result<()> {
        let mut request = self.client.push_request();
        write_stamp(request.get().init_stamp(), stamp);
        write_parcel(request.get().init_parcel(), parcel);
        call(request, |_| Ok(())).await
    }

    pub async fn end(&self, epoch: Epoch, trainer: Trainer, progress: &Progress) -> Result<()> {
        let mut request = self.client.end_request();
        request.get().set_epoch(epoch.0);
        write_trainer(request.get().init_trainer(), trainer);
        write_progress(request.get().init_progress(), progress)?;
        call(request, |_| Ok(())).await
    }

    pub async fn leave(&self, trainer: Trainer) -> Result<()> {
        let mut request = self.client.leave_request();
        write_trainer(request.get().init_trainer(), trainer);
        call(request, |_| Ok(())).await
    }

    pub async fn rows(&self, epoch: Epoch, table: ParameterId) -> Result<u64> {
        let mut request = self.client.rows_request();
        request.get().set_epoch(epoch.0);
        request.get().set_parameter(table.0);
        call(request, |count| Ok(count.get_value())).await
    }

    pub async fn await_step(&self, step: u64) -> Result<u64> {
        let mut request = self.client.await_step_request();
        request.get().set_step(step);
        call(request, |count| Ok(count.get_value())).await
    }

    pub async fn assign(&self, master: Epoch, map: &ShardMap) -> Result<()> {
        let mut request = self.client.assign_request();
        request.get().set_master(master.0);
        write_map(request.get().init_map(), map)?;
        call(request, |_| Ok(())).await
    }

    pub async fn fence(&self, master: Epoch, trainer: Trainer) -> Result<(Progress, bool)> {
        let mut request = self.client.fence_request();
        request.get().set_master(master.0);
        write_trainer(request.get().init_trainer(), trainer);
        call(request, |fenced| Ok((read_progress(fenced.get_progress()?)?, fenced.get_left())))
            .await
    }

    pub async fn settle(
        &self,
        master: Epoch,
        trainer: Trainer,
        progress: &Progress,
        leaves: bool,
    ) -> Result<()> {
        let mut request = self.client.settle_request();
        request.get().set_master(master.0);
        request.get().set_leaves(leaves);
        write_trainer(request.get().init_trainer(), trainer);
        write_progress(request.get().init_progress(), progress)?;
        call(request, |_| Ok(())).await
    }

    pub async fn watch(&self, master: Epoch) -> Result<String> {
        let mut request = self.client.watch_request();
        request.get().set_master(master.0);
        call(request, |reason| Ok(reason.get_value()?.to_string()?)).await
    }

    pub async fn order<T: DeserializeOwned>(&self, master: Epoch, order: &Order) -> Result<T> {
        let mut request = self.client.order_request();
        request.get().set_master(master.0);
        request.get().set_json(json(order)?);
        call(request, |answer| read_json(answer.get_value()?)).await
    }

    pub async fn hold(&self, master: Epoch) -> Result<HoldStub> {
        let mut request = self.client.hold_request();
        request.get().set_master(master.0);
        call(request, |held| {
            let trainers = held.get_ended()?.iter().collect();
            Ok(HoldStub {
                position: Position { step: held.get_step(), trainers },
                client: held.get_hold()?,
            })
        })
        .await
    }
}

/// Dropping it lets the server go on.
pub struct HoldStub {
    position: Position,
    client: hold::Client,
}

impl HoldStub {
    pub fn position(&self) -> &Position {
        &self.position
    }

    pub async fn reach(&self, step: u64) -> Result<()> {
        let mut request = self.client.reach_request();
        request.get().set_step(step);
        call(request, |_| Ok(())).await
    }

    pub async fn save(&self, folder: &Path, step: u64) -> Result<Vec<u8>> {
        let mut request = self.client.save_request();
        request.get().set_folder(folder.as_os_str().as_bytes());
        request.get().set_step(step);
        call(request, |share| Ok(share.get_value()?.to_vec())).await
    }
}
