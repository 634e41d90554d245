//! Answers the master's RPC interface.

use std::rc::Rc;

use sateen_cluster::Cluster;
use sateen_model::{ContainerId, Refusal, ServerId, ShardMap, Trainer, TrainerId};
use sateen_spec::{Readiness, SERVERS};
use sateen_wire::{
    Caller, Command, Conditions, MasterService, News, Notice, Seen, Welcome, check_metrics,
};

use crate::master::Master;
use crate::planner::{Input, Ticket};

pub(crate) struct Service<C>(pub(crate) Rc<Master<C>>);

impl<C: Cluster> Service<C> {
    /// The trainer's new incarnation, and the step that it goes on with.
    async fn admit(&self, id: TrainerId) -> Result<(Trainer, u64), Refusal> {
        let mut latest = self.0.incarnations[&id].lock().await;
        let step = match *latest {
            0 => self.0.stored.trainers().find(|(other, _)| *other == id).map_or(0, |it| it.1),
            incarnation => {
                let settled =
                    self.0.await_servers().await?.settle(Trainer { id, incarnation }, false).await;
                settled.map_err(|failure| Refusal::Failed(failure.to_string()))?
            }
        };
        *latest += 1;
        Ok((Trainer { id, incarnation: *latest }, step))
    }
}

impl<C: Cluster> MasterService for Service<C> {
    async fn join(&self, instance: Option<(&str, u32)>) -> Result<Welcome, Refusal> {
        let (master, job) = (&self.0, &self.0.stored.job);
        let map = master.await_ready().await?.map(|servers| servers.map.clone());
        let mut welcome =
            Welcome { mode: job.mode, step: 0, instances: 1, trainer: None, map, launch: 0 };
        let Some((group, instance)) = instance else { return Ok(welcome) };
        let id = ContainerId::new(group, instance);
        welcome.launch = master.until(|planner| planner.launch_of(&id)).await?;
        welcome.instances = master.planner.borrow().size(group)?;
        master.observe(Input::Reached(id, Readiness::Connected));
        if let Some(id) = job.trainer(group, instance) {
            let (trainer, step) = self.admit(id).await?;
            (welcome.trainer, welcome.step) = (Some(trainer), step);
        }
        Ok(welcome)
    }

    async fn shard_map(&self) -> Result<ShardMap, Refusal> {
        Ok(self.0.await_servers().await?.map.clone())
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
        let id = ContainerId::new(SERVERS, server.0);
        self.0.planner.borrow().launch_of(&id)?;
        self.0.addresses.borrow_mut().entry(server.0).or_insert(address);
        self.0.observe(Input::Reached(id, Readiness::Signalled));
        Ok(())
    }

    async fn status(&self) -> Result<String, Refusal> {
        serde_json::to_string(&self.0.measure().await)
            .map_err(|error| Refusal::Failed(error.to_string()))
    }

    fn tell(&self, caller: Caller, notice: Notice) -> Result<(), Refusal> {
        self.0.planner.borrow().is_stopping(&caller)?;
        let id = caller.id;
        self.0.observe(match notice {
            Notice::Ready => Input::Reached(id, Readiness::Signalled),
            Notice::GiveUp(reason) => Input::GaveUp(id, self.0.fit_to_show(&reason)),
            Notice::Answer { message, outcome } => {
                let outcome = outcome.map_err(|reason| self.0.fit_to_show(&reason));
                Input::Answered { id, message: Ticket(message), outcome }
            }
            Notice::StopJob => {
                tracing::info!("{id} asks for the job to be stopped");
                Input::Stop { force: false }
            }
        });
        Ok(())
    }

    async fn listen(&self, caller: Caller, seen: Seen) -> Result<News, Refusal> {
        let (master, group) = (&self.0, &caller.id.group);
        master.planner.borrow().is_stopping(&caller)?;
        if seen.conditions.is_none() {
            master.observe(Input::Listening(caller.id.clone()));
        }
        master
            .until(|planner| {
                let conditions = Conditions {
                    stopping: planner.is_stopping(&caller)?,
                    instances: planner.size(group)?,
                    levels: master.levels.borrow().of(group),
                    secrets: master.secrets.borrow().clone(),
                };
                let message = seen.conditions.as_ref().and_then(|_| planner.fetch(&caller, &seen));
                let is_news = message.is_some() || seen.conditions.as_ref() != Some(&conditions);
                Ok(is_news.then_some(News { conditions, message }))
            })
            .await
    }

    async fn command(&self, command: Command) -> Result<String, Refusal> {
        self.0.command(command).await
    }
}
