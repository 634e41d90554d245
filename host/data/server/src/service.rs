//! Answers the server's RPC interface, on one thread.

use std::rc::Rc;

use rayon::prelude::*;
use sateen_checkpoint::Checkpoint;
use sateen_model::{Append, Appended, Epoch, Refusal, Request, ServerId, ShardId};
use sateen_protocol::{Answered, Attempts, Call, Frame};
use sateen_service::{Host, Server};
use sateen_storage::{Origin, Series};
use sateen_wire::{Increments, Order, ServerService};
use serde_json::{Value, json};

use crate::host::Thread;
use crate::optimizers::on;
use crate::save::{Frozen, Hold};

pub(crate) struct Service(pub(crate) Rc<Server<Thread>>);

impl ServerService for Service {
    type Hold = Hold;
    type Frozen = Frozen;

    async fn answer(&self, call: Call<'_>) -> Result<Vec<u8>, Refusal> {
        self.0.answer(call).await
    }

    async fn take<'a>(
        &self,
        frame: &Frame<'_>,
        answer: impl FnOnce(usize) -> &'a mut [u8],
    ) -> Result<Answered, Refusal> {
        self.0.take(frame, answer).await
    }

    async fn append(
        &self,
        route: [ServerId; 2],
        appends: &[Append<&[u8]>],
    ) -> Result<Appended, Refusal> {
        self.0.append(route, appends).await
    }

    fn find_master(&self) -> Result<String, Refusal> {
        let address = self.0.host().process.dir.master_address();
        address.ok_or_else(|| Refusal::Failed("the job has ended".into()))
    }

    async fn order(&self, master: Epoch, order: Order) -> Result<Value, Refusal> {
        let (Server { shared, router, .. }, process) = (&*self.0, &self.0.host().process);
        shared.check_master(master)?;
        Ok(match order {
            Order::Follow(plan) => {
                let followed = process.optimizers.follow(shared, plan).await;
                json!(followed.inspect_err(|why| _ = process.unfit.set(why.to_string()))?)
            }
            Order::Limit(bytes) => {
                shared.store.budget().set_limit(bytes.min(process.memory.host.most_bytes));
                Value::Null
            }
            Order::Admit(tickets) => {
                process.tickets.send_replace(tickets);
                Value::Null
            }
            Order::Fill { shards, trainers, start, checkpoint, is_resumed } => {
                let shared = shared.clone();
                let fill = on(&process.helpers, move || {
                    let from = checkpoint.as_deref().map(Checkpoint::open).transpose();
                    let from = from.map_err(|error| Refusal::Failed(error.to_string()))?;
                    let from = from.as_ref().map(|checkpoint| Origin { checkpoint, is_resumed });
                    let fill = |id| shared.store.fill(id, &trainers, &start, from);
                    shards.into_par_iter().try_for_each(fill)
                });
                json!(fill.await?)
            }
            Order::Census(shards) => {
                let shared = shared.clone();
                self.0
                    .host()
                    .aside(move || shared.store.census(&shards).map(|it| json!(it)))
                    .await?
            }
            Order::Shadow { optimizer, plugins, steps, limit } => {
                let versions_of = shared.store.versions_of(&optimizer).map_err(Refusal::Invalid)?;
                let reach = async |step| {
                    router.ask(&mut Attempts::default(), &Request::AwaitStep(step)).await
                };
                let is_enough = async { reach(reach(0).await?.step().saturating_add(steps)).await };
                json!(process.optimizers.shadow(&versions_of, plugins, is_enough, limit).await?)
            }
        })
    }

    async fn hold(&self, master: Epoch, step: u64) -> Result<(u64, Hold), Refusal> {
        self.0.shared.check_master(master)?;
        self.0.hold(step).await.map(|(step, hold)| (step, Hold(hold)))
    }

    async fn freeze(
        &self,
        master: Epoch,
        step: u64,
        shards: Vec<ShardId>,
        increments: Option<Increments>,
    ) -> Result<Frozen, Refusal> {
        self.0.shared.check_master(master)?;
        let series = move || increments.map(|it| Series::new(it.last.as_deref(), it.most));
        self.0.freeze(step, shards, series).await.map(Frozen)
    }
}
