//! Serves the calls that carry rows and slices.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sateen_model::{Answer, Mode, Part, Precision, Query, Refusal, Stamp};
use sateen_storage::{Receipt, Schema, Shard, ShardStore};
use sateen_wire::{MAX_MESSAGE_BYTES, Parcel};
use tokio::task::spawn_local;
use tokio::time::sleep;

use crate::state::State;

/// A pull of up to this many values takes less time than handing it to another thread.
const SMALL_PULL_VALUES: usize = 1024;
/// The keys of a pull for each helper thread. Looking them up takes longer than waking a thread.
const KEYS_A_HELPER: usize = 8192;
/// The most values in one pull, so that the answer fits in a message.
const MAX_PULL_VALUES: usize = MAX_MESSAGE_BYTES / 2 / size_of::<f32>();
/// A reservation expires after this time. A push follows it at once, unless its trainer has died.
const RESERVATION_LIMIT: Duration = Duration::from_secs(10);
/// The least time between two events about refusals for lack of memory.
const TELL_EVERY: Duration = Duration::from_secs(60);

/// What the master is told of refusals for lack of memory.
#[derive(Default)]
pub(crate) struct Shortage {
    pub(crate) told: Option<(u64, String)>,
    at: Option<Instant>,
}

impl State {
    /// The schema of the parcel's parameter, once this server serves the parcel's shards.
    async fn schema_of(&self, parcel: &Parcel) -> Result<Arc<Schema>, Refusal> {
        self.serving(parcel.parts.iter().map(|part| part.shard)).await?;
        self.shard_store().schema_of(parcel.parameter)
    }

    pub(crate) fn tell_if_full(&self, refusal: &Refusal) {
        let shortage = &mut *self.shortage.borrow_mut();
        if let Refusal::Full(why) = refusal
            && shortage.at.is_none_or(|at| at.elapsed() > TELL_EVERY)
        {
            tracing::warn!("{why}");
            let told = Some((self.next_number(), why.clone()));
            *shortage = Shortage { told, at: Some(Instant::now()) };
            self.pool.shared.news.notify_waiters();
        }
    }

    pub(crate) async fn initialize(&self, parcel: Parcel) -> Result<(), Refusal> {
        let schema = self.schema_of(&parcel).await?;
        self.measure_memory();
        let (parcel, _aside) = self.beside_save(&schema, parcel, 0).await?;
        let initialize = self.pool.write(move |shared| {
            shared.check_values(&schema, &parcel.parts)?;
            shared
                .each(&parcel.parts, |part, _| Ok(shared.shard_store.initialize(&schema, part)?))
        });
        self.safe(initialize.await.inspect_err(|it| self.tell_if_full(it))?).await
    }

    pub(crate) async fn pull<'a>(
        &self,
        parcel: Parcel,
        answer: impl FnOnce(usize) -> &'a mut [u8],
    ) -> Result<(), Refusal> {
        let (schema, shard_store) = (self.schema_of(&parcel).await?, self.shard_store());
        let (Parcel { step, precision, parts, .. }, parameter) = (parcel, &schema.parameter);
        let keys: usize = parts.iter().map(|part| part.keys.len()).sum();
        let values = keys * parameter.most_values_of_a_key();
        if values > MAX_PULL_VALUES {
            return Err(
                parameter.invalid(format!("a message can ask for {MAX_PULL_VALUES} values"))
            );
        }
        parts
            .iter()
            .try_for_each(|part| Shard::check_keys(shard_store.sharding(), &schema, part))?;
        let sizes = parts.iter().map(|part| parameter.values_of(&part.keys) * precision.bytes());
        let mut rest = answer(sizes.clone().sum());
        let places =
            Vec::from_iter(sizes.map(|bytes| rest.split_off_mut(..bytes).unwrap_or_default()));

        let is_small =
            values <= SMALL_PULL_VALUES && !parts.iter().any(|it| shard_store.is_busy(it.shard));
        if is_small || self.pool.is_idle() {
            let pull = |(part, to): (&Part, &mut [u8])| match precision {
                _ if to.is_empty() => shard_store.pull_into(&schema, part, step, &mut []),
                Precision::Float32 => {
                    shard_store.pull_into(&schema, part, step, bytemuck::cast_slice_mut(to))
                }
                _ => shard_store.pull(&schema, part, step).map(|it| precision.encode_into(&it, to)),
            };
            return self.pool.lead(parts.iter().zip(places).collect(), keys / KEYS_A_HELPER, pull);
        }
        let pull =
            move |shard_store: &ShardStore, part: &Part| Ok(shard_store.pull(&schema, part, step)?);
        let pulled =
            self.pool.run(move |shared| shared.each(&parts, |it, _| pull(&shared.shard_store, it)));
        for (values, to) in pulled.await?.iter().zip(places).filter(|(it, _)| !it.is_empty()) {
            precision.encode_into(values, to);
        }
        Ok(())
    }

    pub(crate) async fn query(&self, query: Query) -> Result<Answer, Refusal> {
        let shards = match &query {
            Query::Count(_, shards) => shards.clone(),
            Query::Stored { keys, .. } => keys.iter().map(|(shard, _)| *shard).collect(),
            Query::Scan { shard, .. } => vec![*shard],
            Query::Optimizer(..) => Vec::new(),
        };
        self.serving(shards).await?;
        let answer = self.pool.run(move |shared| {
            shared.with_worker(|worker| Ok(shared.shard_store.answer(&query, worker)?))
        });
        answer.await
    }

    pub(crate) async fn push(&self, parcel: Parcel, stamp: Stamp) -> Result<u64, Refusal> {
        let (schema, shard_store) = (self.schema_of(&parcel).await?, self.shard_store());
        self.measure_memory();
        let (parcel, aside) = match shard_store.mode() {
            Mode::Sync => (parcel, None),
            _ => self.beside_save(&schema, parcel, stamp.step).await?,
        };
        // Staging runs no optimizer, and takes less time than a hand-off.
        let pushed = if shard_store.mode() == Mode::Sync && self.pool.is_idle() {
            let staged = self.stage(&schema, stamp, parcel);
            self.pool.shared.written.notify_waiters();
            staged
        } else {
            let push = self.pool.write(move |shared| {
                let (Parcel { purpose, parts, .. }, shard_store) = (parcel, &shared.shard_store);
                shared.each(&parts, |it, worker| {
                    Ok(shard_store.check_push(&schema, &purpose, it, worker)?)
                })?;
                let room = shard_store.make_room(&schema, (stamp.id, &purpose), &parts)?;
                shared.each(parts, |part, worker| {
                    shared.check_can_train()?;
                    shard_store.push(&schema, (stamp, &purpose), part, &room, worker)
                })
            });
            push.await
        };
        drop(aside);
        self.safe(pushed.inspect_err(|it| self.tell_if_full(it))?).await?;
        Ok(shard_store.max_unreserved_bytes())
    }

    fn stage(
        &self,
        schema: &Schema,
        stamp: Stamp,
        Parcel { purpose, parts, .. }: Parcel,
    ) -> Result<Vec<Receipt>, Refusal> {
        let (shard_store, worker) = (self.shard_store(), &mut *self.worker.borrow_mut());
        parts.iter().try_for_each(|it| shard_store.check_push(schema, &purpose, it, worker))?;
        let room = shard_store.make_room(schema, (stamp.id, &purpose), &parts)?;
        parts
            .into_iter()
            .map(|part| shard_store.stage(schema, (stamp, &purpose), part, &room))
            .collect()
    }

    pub(crate) async fn reserve(
        self: &Rc<Self>,
        parcel: Parcel,
        Stamp { id, .. }: Stamp,
    ) -> Result<u64, Refusal> {
        if parcel.parts.iter().all(|part| part.keys.is_empty()) {
            self.shard_store().give_up(id);
            return Ok(0);
        }
        let (schema, state) = (self.schema_of(&parcel).await?, self.clone());
        spawn_local(async move {
            sleep(RESERVATION_LIMIT).await;
            // The push may be waiting for the save.
            while state.saves.get() > 0 {
                sleep(RESERVATION_LIMIT).await;
            }
            state.shard_store().give_up(id);
        });
        self.measure_memory();
        let reserve = self.pool.run(move |shared| {
            let sharding = shared.shard_store.sharding();
            parcel.parts.iter().try_for_each(|part| Shard::check_keys(sharding, &schema, part))?;
            shared.shard_store.reserve(&schema, (id, &parcel.purpose), &parcel.parts)
        });
        reserve.await.inspect_err(|it| self.tell_if_full(it))?;
        Ok(self.shard_store().max_unreserved_bytes())
    }
}
