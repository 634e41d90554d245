//! Answers the master's RPC interface.

use std::path::PathBuf;
use std::rc::Rc;

use sateen_cluster::Cluster;
use sateen_model::{Refusal, ServerId, ShardMap, Trainer, TrainerId};
use sateen_spec::suggest;
use sateen_wire::{MasterService, Welcome, check_metrics};
use tokio::task::spawn_local;

use crate::master::Master;
use crate::planner::Event;
use crate::servers::Servers;

pub(crate) struct Service<C>(pub(crate) Rc<Master<C>>);

impl<C: Cluster> Service<C> {
    /// Waits until the servers are ready, which the planner limits. `None` if the job has none.
    async fn ready(&self) -> Result<Option<&Servers>, Refusal> {
        loop {
            let changed = self.0.changed.notified();
            {
                let planner = self.0.planner.borrow();
                if planner.is_broken() || (planner.is_ending() && !planner.is_ready()) {
                    let reason = planner.reason().unwrap_or("it was stopped");
                    return Err(Refusal::Failed(format!("the job is ending: {reason}")));
                }
                if planner.is_ready() {
                    return Ok(self.0.servers.get());
                }
            }
            changed.await;
        }
    }

    async fn servers(&self) -> Result<&Servers, Refusal> {
        self.ready().await?.ok_or_else(|| Refusal::Invalid("this job has no servers".into()))
    }

    /// The trainer's new incarnation, and the step that it goes on with.
    async fn admit(&self, id: TrainerId) -> Result<(Trainer, u64), Refusal> {
        let mut latest = self.0.incarnations[&id].lock().await;
        let step = match *latest {
            0 => self.0.stored.trainers().find(|(other, _)| *other == id).map_or(0, |it| it.1),
            incarnation => {
                let settled =
                    self.servers().await?.settle(Trainer { id, incarnation }, false).await;
                settled.map_err(|failure| Refusal::Failed(failure.to_string()))?
            }
        };
        *latest += 1;
        Ok((Trainer { id, incarnation: *latest }, step))
    }
}

impl<C: Cluster> MasterService for Service<C> {
    async fn join(&self, instance: Option<(&str, u32)>) -> Result<Welcome, Refusal> {
        let job = &self.0.stored.job;
        let map = self.ready().await?.map(|servers| servers.map.clone());
        let mut welcome = Welcome { mode: job.mode, step: 0, instances: 1, trainer: None, map };
        let Some((name, instance)) = instance else { return Ok(welcome) };
        let Some(group) = job.group(name) else {
            let hint = suggest(name, job.groups.iter().map(|group| group.name.as_str()));
            return Err(Refusal::Invalid(format!("the job has no group `{name}`; {hint}")));
        };
        if instance >= group.instances {
            return Err(Refusal::Invalid(format!("the group `{name}` has no instance {instance}")));
        }
        welcome.instances = group.instances;
        if let Some(id) = job.trainer(name, instance) {
            let (trainer, step) = self.admit(id).await?;
            (welcome.trainer, welcome.step) = (Some(trainer), step);
        }
        Ok(welcome)
    }

    async fn shard_map(&self) -> Result<ShardMap, Refusal> {
        Ok(self.servers().await?.map.clone())
    }

    fn report(&self, new: Vec<(String, f64)>) -> Result<(), Refusal> {
        let mut metrics = self.0.metrics.borrow().clone();
        metrics.extend(
            new.into_iter().map(|(name, value)| (name, value.is_finite().then_some(value))),
        );
        check_metrics(metrics.keys())?;
        self.0.metrics.replace(metrics);
        Ok(())
    }

    fn publish(&self, server: ServerId, address: String) -> Result<(), Refusal> {
        if self.0.stored.job.servers.as_ref().is_none_or(|servers| server.0 >= servers.instances) {
            return Err(Refusal::Invalid(format!("the job has no server {server}")));
        }
        self.0.addresses.borrow_mut().entry(server.0).or_insert(address);
        self.0.observe(Event::Published(server.0));
        Ok(())
    }

    async fn status(&self) -> Result<String, Refusal> {
        serde_json::to_string(&self.0.measure().await)
            .map_err(|error| Refusal::Failed(error.to_string()))
    }

    fn stop(&self, force: bool) -> Result<(), Refusal> {
        self.0.observe(Event::Stop { force });
        Ok(())
    }

    async fn save(&self, folder: PathBuf) -> Result<PathBuf, Refusal> {
        self.servers().await?;
        if self.0.planner.borrow().is_ending() {
            return Err(Refusal::Failed(
                "the job is ending, and saves its last checkpoint itself".into(),
            ));
        }
        // On a task of its own, so that a caller who leaves does not pull the folder from under
        // the servers.
        let master = self.0.clone();
        let saved = spawn_local(async move { master.save(&folder).await }).await;
        saved.unwrap_or_else(|error| Err(error.to_string())).map_err(Refusal::Failed)
    }
}
