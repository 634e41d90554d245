//! Answers the master's RPC interface. No answer shows what a successor would not know.

use std::path::PathBuf;
use std::rc::Rc;

use sateen_coord::Attachment;
use sateen_model::{
    Command, Conditions, ContainerId, Epoch, LaunchId, News, Refusal, Request, Seen, ShardMap,
    Trainer, TrainerId,
};
use sateen_planner::{Input, Ticket};
use sateen_spec::{Readiness, SERVERS};
use sateen_wire::{Link, MasterService, Notice, Welcome, check_metrics};

use crate::master::Master;

/// The service for one connection.
pub(crate) struct Service {
    pub(crate) master: Rc<Master>,
    pub(crate) connection: u64,
}

impl Drop for Service {
    fn drop(&mut self) {
        if self.master.core.state.borrow_mut().heartbeats.hang_up(self.connection) {
            self.master.core.touch();
        }
    }
}

impl Service {
    async fn once_stored<T>(&self, answer: T) -> T {
        self.master.core.durable().await;
        answer
    }

    fn hear(&self, caller: &LaunchId) {
        if self.master.core.state.borrow_mut().heartbeats.hear(caller, self.connection) {
            self.master.core.touch();
        }
    }

    async fn welcome(&self, instance: Option<(&str, u32)>) -> Result<Welcome, Refusal> {
        let (core, job) = (&self.master.core, &self.master.core.stored.job);
        let map = match instance {
            // A server must not wait for the servers to be ready, which needs it to join first.
            Some((SERVERS, _)) => None,
            _ => core.await_ready().await.map(|()| core.state.borrow().fleet.map().cloned())?,
        };
        let mut welcome =
            Welcome { mode: job.mode, step: 0, instances: 1, trainer: None, map, launch: 0 };
        let Some((group, instance)) = instance else { return Ok(welcome) };
        let id = ContainerId::new(group, instance);
        welcome.launch = core.until(|planner| planner.launch_of(&id)).await?;
        welcome.instances = core.planner.borrow().size(group)?;
        if let Some(trainer) = job.trainer(group, instance) {
            let (trainer, step) = self.admit(&id, trainer).await?;
            (welcome.trainer, welcome.step) = (Some(trainer), step);
        }
        // This follows the admission, since it may dismiss the trainer, which admission would undo.
        core.observe(Input::Reached(id.clone(), Readiness::Connected));
        self.hear(&LaunchId { id, launch: welcome.launch });
        Ok(welcome)
    }

    /// The trainer's new incarnation, and the step that it goes on with.
    async fn admit(
        &self,
        container: &ContainerId,
        id: TrainerId,
    ) -> Result<(Trainer, u64), Refusal> {
        let core = &self.master.core;
        self.master.rewinds.await_replay_holds().await?;
        let trainer = Trainer { id, incarnation: core.incarnation(container) + 1 };
        core.state.borrow_mut().incarnations.insert(container.to_string(), trainer.incarnation);
        // Store the incarnation first, so that a successor cannot hand it out again.
        core.durable().await;
        let admitted = core.on_roster(async |server| server.ask(&Request::Admit(trainer)).await);
        Ok((trainer, admitted.await?.step()))
    }

    fn notice(&self, caller: LaunchId, notice: Notice) -> Result<(), Refusal> {
        let core = &self.master.core;
        core.planner.borrow().is_stopping(&caller)?;
        let id = caller.id;
        core.observe(match notice {
            Notice::Ready => Input::Reached(id, Readiness::Signalled),
            Notice::GiveUp(reason) => Input::GaveUp(id, core.fit_to_show(&reason)),
            Notice::Answer { message, outcome } => {
                let outcome = outcome.map_err(|reason| core.fit_to_show(&reason));
                Input::Answered { id, message: Ticket(message), outcome }
            }
            Notice::StopJob => {
                tracing::info!("{id} asks for the job to be stopped");
                Input::Stop { force: false }
            }
        });
        Ok(())
    }

    async fn news(&self, caller: LaunchId, seen: Seen) -> Result<News, Refusal> {
        let (core, group) = (&self.master.core, &caller.id.group);
        core.planner.borrow().is_stopping(&caller)?;
        if seen.conditions.is_none() {
            core.observe(Input::Listening(caller.id.clone()));
        }
        core.until(|planner| {
            let conditions = Conditions {
                stopping: planner.is_stopping(&caller)?,
                instances: planner.size(group)?,
                levels: core.state.borrow().levels.of(group),
                secrets: self.master.commands.secrets.versions.borrow().clone(),
            };
            let message = seen.conditions.as_ref().and_then(|_| planner.fetch(&caller, &seen));
            let is_news = message.is_some() || seen.conditions.as_ref() != Some(&conditions);
            Ok(is_news.then_some(News { conditions, message }))
        })
        .await
    }
}

impl MasterService for Service {
    type Store = Attachment;

    async fn join(&self, instance: Option<(&str, u32)>) -> Result<Welcome, Refusal> {
        self.once_stored(self.welcome(instance).await).await
    }

    async fn shard_map(&self, after: Epoch) -> Result<ShardMap, Refusal> {
        tokio::select! {
            map = self.master.core.router.later_than(after) => Ok(ShardMap::clone(&map)),
            over = self.master.core.while_serving(|| None) => self.once_stored(over).await,
        }
    }

    async fn report(&self, new: Vec<(String, f64)>, durably: bool) -> Result<(), Refusal> {
        let mut metrics = self.master.core.state.borrow().metrics.clone();
        metrics.extend(
            new.into_iter().map(|(name, value)| (name, value.is_finite().then_some(value))),
        );
        check_metrics(metrics.keys())?;
        self.master.core.state.borrow_mut().metrics = metrics;
        if durably {
            self.master.core.durable().await;
        }
        Ok(())
    }

    fn beat(&self, caller: LaunchId) -> Result<(), Refusal> {
        if self.master.core.planner.borrow().has_ended(&caller) {
            return Err(Refusal::Fenced(format!("this launch of {} has ended", caller.id)));
        }
        if self.master.core.planner.borrow().is_stopping(&caller).is_ok() {
            self.hear(&caller);
        }
        Ok(())
    }

    fn store(&self) -> Result<Attachment, Refusal> {
        let host = self.master.core.tenure.stores.hosts.first();
        Ok(host.ok_or_else(|| Refusal::Invalid("this job's store is ZooKeeper".into()))?.attach())
    }

    async fn status(&self) -> Result<String, Refusal> {
        serde_json::to_string(&self.master.measure().await)
            .map_err(|error| Refusal::Failed(error.to_string()))
    }

    async fn tell(&self, caller: LaunchId, notice: Notice) -> Result<(), Refusal> {
        self.once_stored(self.notice(caller, notice)).await
    }

    async fn keep_instances(&self, caller: LaunchId, why: String) -> Result<u32, Refusal> {
        let why = self.master.core.fit_to_show(&why);
        let size = self.master.core.planner.borrow_mut().keep_instances(&caller, why);
        self.once_stored(size).await
    }

    async fn save(
        &self,
        caller: LaunchId,
        folder: Option<PathBuf>,
        request: u64,
    ) -> Result<String, Refusal> {
        self.master.core.planner.borrow().is_stopping(&caller)?;
        folder.iter().try_for_each(|folder| self.master.core.cluster.check_durable(folder))?;
        let folder = folder.unwrap_or_else(|| self.master.core.own_checkpoints());
        self.command(request, Command::Save(folder)).await
    }

    async fn listen(&self, caller: LaunchId, seen: Seen) -> Result<News, Refusal> {
        self.once_stored(self.news(caller, seen).await).await
    }

    async fn command(&self, request: u64, command: Command) -> Result<String, Refusal> {
        self.once_stored(self.master.commands.command(request, command).await).await
    }
}
