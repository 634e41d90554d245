//! Holds the job and freezes its shards, as for a checkpoint. No file is written.

use std::rc::Rc;

use futures::future::join_all;
use sateen_model::ShardId;

use super::Master;
use crate::Event;
use crate::runtime::{MS, count, random, sleep};
use crate::server::Server;

impl Master {
    pub(super) async fn save(self: Rc<Self>) {
        let world = &self.world;
        loop {
            let is_due = || world.wants_save.get() && self.fleet.borrow().is_steady();
            world.changed.until(|| is_due().then_some(())).await;
            world.wants_save.set(false);
            self.fleet.borrow_mut().is_saving = true;
            if self.freeze().await.is_some() {
                count(Event::Save);
                sleep(random(0..200 * MS)).await;
            }
            self.fleet.borrow_mut().is_saving = false;
            world.changed.notify();
        }
    }

    /// A save may fail. One that succeeds must be right.
    async fn freeze(&self) -> Option<()> {
        let (map, job, epoch) = (self.router.map().ok()?, &self.world.job, self.epoch);
        let hold = async move |server: &Rc<Server>| server.hold(epoch).await;
        let roster = map.owner(job.sharding.roster());
        let position = self.router.call(roster, async |link| link.run(hold).await).await.ok()?;
        let step = position.step;
        let freeze = |(owner, shards): (_, Vec<ShardId>)| {
            let freeze = async move |server: &Rc<Server>| server.freeze(step, &shards).await;
            self.router.call(owner, async move |link| link.run(freeze).await)
        };
        let frozen = join_all(map.by_owner(job.sharding.shards()).into_iter().map(freeze)).await;
        let sums = frozen.into_iter().collect::<Result<Vec<_>, _>>().ok()?.concat();
        self.world.history.borrow().check_save(job, &position, &sums);
        Some(())
    }
}
