//! Answers what clients ask about the stored keys and the optimizers.

use std::collections::BTreeMap;

use sateen_model::{Answer, ParameterRef, Query, Refusal, ShardId, TableCensus, Tuning};
use sateen_rows::ABSENT;

use super::ShardStore;
use crate::Worker;
use crate::block::Block;

impl ShardStore {
    pub fn answer(&self, query: &Query, worker: &mut Worker) -> Result<Answer, Refusal> {
        match *query {
            Query::Count(parameter, ref shards) => {
                let count =
                    |&shard: &ShardId| self.read(shard, parameter, 0, |it| it.keys() as u64);
                shards.iter().map(count).sum::<Result<_, _>>().map(Answer::Count)
            }
            Query::Stored { parameter, step, ref keys } => {
                let mut stored = Vec::new();
                for (shard, keys) in keys {
                    let places = self.read(*shard, parameter, step, |block| block.places(keys))?;
                    let present = keys.iter().zip(places).filter(|(_, place)| *place != ABSENT);
                    stored.extend(present.map(|(key, _)| key));
                }
                Ok(Answer::Keys(stored))
            }
            Query::Scan { parameter, step, shard, from, columns } => {
                self.read(shard, parameter, step, |block| Answer::Page(block.page(from, columns)))
            }
            Query::Optimizer(ref name, ref tuning) => self.describe(name, tuning, worker),
        }
    }

    /// The tables of `shards` by name. The shards' counts start anew, and each is locked in turn.
    pub fn census(&self, shards: &[ShardId]) -> Result<BTreeMap<String, TableCensus>, Refusal> {
        let mut tables = BTreeMap::<String, TableCensus>::new();
        for &shard in shards {
            let replica = self.shard(shard)?;
            for block in replica.serve(replica.state.lock())?.blocks.values_mut() {
                let Some(counts) = block.row_counts().map(std::mem::take) else { continue };
                let parameter = &block.schema.parameter;
                if !parameter.is_of_model() && !parameter.is_candidates() {
                    continue;
                }
                let table = match tables.get_mut(parameter.name()) {
                    Some(table) => table,
                    None => tables.entry(parameter.name().into()).or_insert(TableCensus {
                        optimizer: parameter.optimizer().into(),
                        generation: parameter.generation(),
                        ..TableCensus::default()
                    }),
                };
                table.bytes += block.bytes;
                if !parameter.is_candidates() {
                    table.rows += block.keys() as u64;
                    table.counts.add(counts);
                }
            }
        }
        Ok(tables)
    }

    fn read<T>(
        &self,
        shard: ShardId,
        parameter: ParameterRef,
        step: u64,
        read: impl FnOnce(&mut Block) -> T,
    ) -> Result<T, Refusal> {
        let replica = self.shard(shard)?;
        let mut shard = replica.serve(replica.state.lock())?;
        shard.check_reached(step)?;
        shard.blocks.of(&*self.schema_of(parameter)?).map(read)
    }

    fn describe(
        &self,
        name: &str,
        tuning: &Tuning,
        worker: &mut Worker,
    ) -> Result<Answer, Refusal> {
        // Read the switch number first, so that the values are at least as new as it is.
        let switch =
            self.schemas.loaded_versions.read().values().map(|it| it.switches()).max().unwrap_or(0);
        let layout = self.versions_of(name).map_err(Refusal::Invalid)?.top();
        let plugin = worker.plugin(layout.version, tuning).ok_or(Refusal::StaleMap)?;
        let plugin =
            plugin.map_err(|why| Refusal::Invalid(format!("optimizer `{name}`: {why}")))?;
        let plugin =
            serde_json::to_string(&plugin).map_err(|it| Refusal::Failed(it.to_string()))?;
        Ok(Answer::Optimizer { plugin, slots: layout.slots.clone(), switch })
    }
}
