//! Has the servers count the rows and the bytes of each table.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use sateen_model::TableCensus;
use sateen_planner::Time;
use sateen_status::TableStatus;
use sateen_wire::Order;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::fade_in;
use crate::core::Core;

/// The growth and the share of misses are means over about this time.
const MEAN_SECONDS: f64 = 10.0;
/// A table whose rows have been as many for this long has stopped growing.
const STILL: Duration = Duration::from_secs(5);
const EVERY: Duration = Duration::from_secs(1);
/// After a census, the servers rest this long for each table on each shard. That is about a hundred
/// times what counting it takes.
const REST: Duration = Duration::from_micros(10);
/// `status` would rather show old figures than wait longer.
const WAIT_LIMIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Tables {
    pub(crate) all: RefCell<BTreeMap<String, TableStatus>>,
    recent: RefCell<BTreeMap<String, Recent>>,
    wanted: Notify,
    /// How many censuses have begun, and how many have ended.
    begun: Cell<u64>,
    ended: watch::Sender<u64>,
}

#[derive(Clone, Copy, Default)]
struct Recent {
    generation: u64,
    /// They fade, and are of seconds, new rows, new bytes, lookups and misses.
    sums: [f64; 5],
    /// For how long the number of rows has been the same.
    still: Duration,
}

impl Tables {
    /// The totals go on from those of the last master.
    pub(crate) fn new(all: BTreeMap<String, TableStatus>) -> Self {
        Self { all: all.into(), ..Self::default() }
    }

    /// While shards move, some servers refuse, and the sizes of the rest would be too small.
    fn take_counts(&self, of_servers: impl Iterator<Item = (String, TableCensus)>) {
        for (name, census) in of_servers {
            self.all.borrow_mut().entry(name).and_modify(|it| it.counts.add(census.counts));
        }
    }

    fn take(&self, of_servers: impl Iterator<Item = (String, TableCensus)>, elapsed: Time) {
        let (mut old, mut old_recent) = (self.all.take(), self.recent.take());
        let mut found = BTreeMap::<String, TableCensus>::new();
        for (name, TableCensus { optimizer, generation, rows, bytes, counts }) in of_servers {
            let sum = found.entry(name).or_insert(TableCensus {
                optimizer,
                generation,
                ..Default::default()
            });
            (sum.rows, sum.bytes) = (sum.rows + rows, sum.bytes + bytes);
            sum.counts.add(counts);
        }
        for (name, TableCensus { optimizer, generation, rows, bytes, mut counts }) in found {
            let recent = old_recent.remove(&name);
            let is_same = recent.is_none_or(|it| it.generation == generation);
            let last = old.remove(&name).filter(|_| is_same).unwrap_or_default();
            // What a table has when it is first seen may be from a checkpoint, and is no growth.
            let (mut sums, grown) = match recent.filter(|_| is_same) {
                Some(Recent { sums, .. }) => {
                    (sums, [rows as f64 - last.rows as f64, bytes as f64 - last.bytes as f64])
                }
                None => Default::default(),
            };
            let new = [
                elapsed.as_secs_f64(),
                grown[0],
                grown[1],
                counts.lookups as f64,
                counts.misses as f64,
            ];
            fade_in(&mut sums, new, MEAN_SECONDS);
            let still =
                recent.filter(|_| grown[0] == 0.0).map_or(Duration::ZERO, |it| it.still + elapsed);
            if still >= STILL {
                sums[1..3].fill(0.0);
            }
            let [seconds, more_rows, more_bytes, lookups, misses] = sums;
            let rate = |sum: f64| (sum / seconds.max(1.0)).round() + 0.0;
            counts.add(last.counts);
            let status = TableStatus {
                rows,
                bytes,
                rows_per_second: rate(more_rows),
                bytes_per_second: rate(more_bytes),
                counts,
                missing: (lookups > 0.1).then_some(misses / lookups),
                optimizer,
            };
            self.recent.borrow_mut().insert(name.clone(), Recent { generation, sums, still });
            self.all.borrow_mut().insert(name, status);
        }
    }
}

impl Core {
    fn census_rest(&self) -> Duration {
        REST * self.stored.shards * self.tables.all.borrow().len() as u32
    }

    /// No census is cut short, since each takes the counts away from the servers.
    pub(crate) async fn keep_counting_tables(&self) {
        let (tables, mut last) = (&self.tables, self.now());
        while self.stored.job.servers.is_some() {
            let _ = timeout(EVERY, tables.wanted.notified()).await;
            tables.begun.update(|begun| begun + 1);
            let count = self.on_each_owner(async |server, shards| {
                let census = Order::Census(shards.into());
                Ok(server.order::<BTreeMap<_, _>>(self.tenure.epoch, &census).await.ok())
            });
            if let Ok(counted) = count.await {
                let is_whole = counted.iter().all(|(_, it)| it.is_some());
                let counted = counted.into_iter().filter_map(|(_, it)| it).flatten();
                if is_whole {
                    let elapsed =
                        self.now().saturating_sub(std::mem::replace(&mut last, self.now()));
                    tables.take(counted, elapsed);
                } else {
                    tables.take_counts(counted);
                }
            }
            tables.ended.send_replace(tables.begun.get());
            sleep(self.census_rest()).await;
        }
    }

    /// Waits for a census that begins after this call, unless the tables are too many for that.
    pub(crate) async fn refresh_tables(&self) {
        let (begun, mut ended) = (self.tables.begun.get(), self.tables.ended.subscribe());
        if self.router.map().is_ok() && self.census_rest() < WAIT_LIMIT / 10 {
            self.tables.wanted.notify_one();
            let _ = timeout(WAIT_LIMIT, ended.wait_for(|&ended| ended > begun)).await;
        }
    }
}
