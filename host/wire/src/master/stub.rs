//! Calls a master. The methods are described on [`crate::MasterService`].

use std::io;
use std::rc::Rc;

use sateen_model::{Refusal, ServerId, ShardMap};
use sateen_spec::{JobDir, Token};

use crate::codec::{json, read_json, read_map, read_welcome, write_caller};
use crate::outcome::call;
use crate::sateen_capnp::master;
use crate::transport::{Connection, connect};
use crate::{CallError, Caller, Command, News, Notice, Seen, Welcome};

type Result<T> = std::result::Result<T, CallError>;

/// Calls have no time limit of their own.
pub struct MasterStub {
    client: master::Client,
    _connection: Rc<Connection>,
}

impl MasterStub {
    /// Looks up where the job's master listens now.
    pub async fn connect(job: &JobDir) -> Result<Self> {
        Self::present(job, job.token()).await
    }

    /// As [`Self::connect`], with the token that commands need.
    pub async fn connect_to_command(job: &JobDir) -> Result<Self> {
        Self::present(job, job.master_token()).await
    }

    async fn present(job: &JobDir, token: io::Result<Token>) -> Result<Self> {
        let not_running = || Refusal::Failed(format!("the job `{}` is not running", job.name()));
        let address = job.master_address().ok_or_else(not_running)?;
        let token = token.map_err(|error| Refusal::Failed(error.to_string()))?;
        let (client, _connection) = connect(&address, &token).await?;
        Ok(Self { client, _connection })
    }

    pub async fn join(&self, instance: Option<(&str, u32)>) -> Result<Welcome> {
        let mut request = self.client.join_request();
        if let Some((group, instance)) = instance {
            request.get().set_group(group);
            request.get().set_instance(instance);
        }
        call(request, read_welcome).await
    }

    pub async fn shard_map(&self) -> Result<ShardMap> {
        call(self.client.shard_map_request(), read_map).await
    }

    pub async fn report(&self, metrics: &[(String, f64)]) -> Result<()> {
        let mut request = self.client.report_request();
        let mut list = request.get().init_metrics(metrics.len() as u32);
        for ((name, value), place) in metrics.iter().zip(0..) {
            let mut metric = list.reborrow().get(place);
            metric.set_name(name);
            metric.set_value(*value);
        }
        call(request, |_| Ok(())).await
    }

    pub async fn publish(&self, server: ServerId, address: &str) -> Result<()> {
        let mut request = self.client.publish_request();
        request.get().set_server(server.0);
        request.get().set_address(address);
        call(request, |_| Ok(())).await
    }

    pub async fn status(&self) -> Result<String> {
        call(self.client.status_request(), |json| Ok(json.get_value()?.to_string()?)).await
    }

    pub async fn tell(&self, caller: &Caller, notice: &Notice) -> Result<()> {
        let mut request = self.client.tell_request();
        write_caller(request.get().init_caller(), caller);
        request.get().set_json(json(notice)?);
        call(request, |_| Ok(())).await
    }

    pub async fn listen(&self, caller: &Caller, seen: &Seen) -> Result<News> {
        let mut request = self.client.listen_request();
        write_caller(request.get().init_caller(), caller);
        request.get().set_json(json(seen)?);
        call(request, |news| read_json(news.get_value()?)).await
    }

    pub async fn command(&self, command: &Command) -> Result<String> {
        let mut request = self.client.command_request();
        request.get().set_json(json(command)?);
        call(request, |line| Ok(line.get_value()?.to_string()?)).await
    }
}
