//! Calls a master. The methods are described on [`crate::MasterService`].

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use sateen_model::{Refusal, ServerId, ShardMap};
use sateen_spec::JobDir;

use crate::codec::{read_map, read_path, read_welcome};
use crate::outcome::call;
use crate::sateen_capnp::master;
use crate::transport::{Connection, connect};
use crate::{CallError, Welcome};

type Result<T> = std::result::Result<T, CallError>;

/// Calls have no time limit of their own.
pub struct MasterStub {
    client: master::Client,
    _connection: Rc<Connection>,
}

impl MasterStub {
    /// Looks up where the job's master listens now.
    pub async fn connect(job: &JobDir) -> Result<Self> {
        let not_running = || Refusal::Failed(format!("the job `{}` is not running", job.name()));
        let address = job.master_address().ok_or_else(not_running)?;
        let token = job.token().map_err(|error| Refusal::Failed(error.to_string()))?;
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

    pub async fn stop(&self, force: bool) -> Result<()> {
        let mut request = self.client.stop_request();
        request.get().set_force(force);
        call(request, |_| Ok(())).await
    }

    pub async fn save(&self, folder: &Path) -> Result<PathBuf> {
        let mut request = self.client.save_request();
        request.get().set_folder(folder.as_os_str().as_bytes());
        call(request, |path| Ok(read_path(path.get_value()?))).await
    }
}
