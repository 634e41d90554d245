//! Reads one shard's share of a frame's pulls.

use sateen_model::Refusal;
use sateen_rows::{ABSENT, LOOKUP_IDS, Row};
use smallvec::SmallVec;

use super::Shard;
use crate::push::Place;
use crate::table::Table;
use crate::{Pull, Schema};

/// Some ids of one table, the place of their pull, and where their weights begin there.
struct Run<'a> {
    table: &'a Table,
    ids: &'a [u64],
    pull: usize,
    start: usize,
    /// The place of the table's block.
    block: usize,
}

/// The place of a block, a number of its ids that were looked up, and how many had no row.
type Found = (usize, usize, usize);

impl Shard {
    /// Copies the weights of `keys` into `to`, which must have room for them.
    pub fn pull(&self, schema: &Schema, keys: &[u64], to: &mut [f32]) -> Result<(), Refusal> {
        let block = &self.blocks[self.blocks.place_of(schema)?];
        block.check_present(keys).map(|()| block.pull(keys, to))
    }

    /// Reads the parts at `places`. The ids of all tables are looked up together, so that their
    /// waits for memory overlap.
    pub(crate) fn pull_all(
        &mut self,
        pulls: &mut [Pull<'_>],
        places: &[Place],
        rows: &mut Vec<Row>,
    ) {
        let (mut runs, mut count) = (Vec::with_capacity(places.len()), 0);
        let mut found = SmallVec::new();
        places
            .iter()
            .for_each(|it| self.blocks.prefetch(pulls[it.section as usize].schema.parameter.id()));
        for place in places {
            let (number, start) = (place.section as usize, place.first_value as usize);
            let Pull { schema, step, parts, to, refusal } = &mut pulls[number];
            let (keys, width) = (parts[place.part as usize].keys, schema.parameter.width());
            let table = self.check_reached(*step).and_then(|()| {
                let block = self.blocks.place_of(schema)?;
                self.blocks[block].table().map_or_else(
                    || self.pull(schema, keys, &mut to[start..]).map(|()| None),
                    |it| Ok(Some((it, block))),
                )
            });
            let Ok(Some((table, block))) = table.map_err(|why| _ = refusal.get_or_insert(why))
            else {
                continue;
            };
            for (ids, start) in keys.chunks(LOOKUP_IDS).zip((start..).step_by(LOOKUP_IDS * width)) {
                if count + ids.len() > LOOKUP_IDS {
                    read(&mut runs, pulls, rows, &mut found);
                    count = 0;
                }
                runs.push(Run { table, ids, pull: number, start, block });
                count += ids.len();
            }
        }
        read(&mut runs, pulls, rows, &mut found);
        for (block, lookups, misses) in found {
            if let Some(counts) = self.blocks[block].row_counts() {
                counts.lookups += lookups as u64;
                counts.misses += misses as u64;
            }
        }
    }
}

fn read(
    runs: &mut Vec<Run<'_>>,
    pulls: &mut [Pull<'_>],
    rows: &mut Vec<Row>,
    found: &mut SmallVec<[Found; 32]>,
) {
    Table::find_all(runs.iter().map(|run| (run.table, run.ids)), 1, rows);
    let mut rows = &rows[..];
    for Run { table, ids, pull, start, block } in runs.drain(..) {
        let Pull { schema, to, .. } = &mut pulls[pull];
        let own = rows.split_off(..ids.len()).unwrap_or_default();
        found.push((block, ids.len(), own.iter().filter(|&&row| row == ABSENT).count()));
        table.pull((ids, own), schema, &mut to[start..][..ids.len() * schema.parameter.width()]);
    }
}
