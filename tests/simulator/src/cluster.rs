//! Starts and stops servers, as the master's planner does, and gives the fleet its view of them.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use sateen_fleet::View;
use sateen_model::{ServerId, ShardMap};

use crate::Event;
use crate::network::long_time;
use crate::runtime::{MS, Process, count, now, one_in, random, sleep, trace};
use crate::server::Server;
use crate::world::World;

pub(crate) struct Cluster {
    pub(crate) wanted: u64,
    /// A rolling restart replaces all below this one.
    outdated: ServerId,
    launches: u64,
    members: BTreeMap<ServerId, Member>,
    /// Those that died through no order of the master's.
    pub(crate) crashed: BTreeSet<ServerId>,
}

struct Member {
    /// The master knows it to run from this time on.
    is_up_at: u64,
    leaves: bool,
    /// It was silent, and is being killed.
    is_superseded: bool,
}

impl Cluster {
    pub(crate) fn new(wanted: u64) -> Self {
        let (outdated, launches, members, crashed) = Default::default();
        Self { wanted, outdated, launches, members, crashed }
    }

    pub(crate) fn restart(&mut self) {
        self.outdated = ServerId(self.launches);
    }

    pub(crate) fn start_over(&mut self) {
        self.members.clear();
    }

    pub(crate) fn has(&self, server: ServerId) -> bool {
        self.members.contains_key(&server)
    }

    /// Whether exactly the servers that are wanted run.
    pub(crate) fn is_settled(&self, world: &World) -> bool {
        let is_sound = |&id: &ServerId| id >= self.outdated && world.server(id).is_some();
        let stays = self.members.values().all(|member| !member.leaves);
        stays && self.members.len() as u64 == self.wanted && self.members.keys().all(is_sound)
    }

    /// One that leaves is stopped as soon as the planned and the stored map do without it. If more
    /// are wanted again before that, it stays.
    pub(crate) fn tend(&mut self, world: &Rc<World>, planned: Option<&ShardMap>) {
        let stored = world.map.borrow().clone();
        let maps = [planned, stored.as_deref()];
        let is_needed =
            |id| maps.iter().any(|map| map.is_none_or(|it| it.addresses().contains_key(&id)));
        let replaced = self.members.keys().next().copied().filter(|&id| id < self.outdated);
        let mut staying = 0;
        for (&id, member) in &mut self.members {
            let is_spare = staying == self.wanted || Some(id) == replaced;
            member.leaves = is_spare || member.is_superseded;
            staying += u64::from(!is_spare);
        }
        let is_drained =
            |&id: &_, it: &mut Member| it.leaves && !it.is_superseded && !is_needed(id);
        for (id, _) in self.members.extract_if(.., is_drained) {
            if Some(id) == replaced {
                count(Event::RollingRestart);
            }
            trace!("server {id} is stopped");
            world.after(0, move |world| world.kill(id));
        }
        (staying..self.wanted).for_each(|_| self.launch(world));
    }

    pub(crate) fn view(&self, world: &World, superseded: &BTreeSet<ServerId>) -> View {
        let mut view = View { is_complete: true, ..View::default() };
        for (&id, member) in &self.members {
            let is_superseded = member.is_superseded || superseded.contains(&id);
            let (is_up, leaves) = (member.is_up_at <= now(), member.leaves || is_superseded);
            view.is_complete &= !is_superseded && (is_up || leaves);
            let node = (id.0 % world.job.nodes) as usize;
            let server = sateen_fleet::Server { address: String::new(), node, leaves };
            view.servers.extend(is_up.then_some((id, server)));
        }
        view
    }

    /// Some take longer than the fleet waits for one.
    fn launch(&mut self, world: &Rc<World>) {
        let (id, time) =
            (ServerId(self.launches), if one_in(40) { 6000 * MS } else { long_time() });
        trace!("server {id} is launched");
        self.launches += 1;
        self.members
            .insert(id, Member { is_up_at: now() + time, leaves: false, is_superseded: false });
        world.servers.borrow_mut().insert(id, Server::start(world, id));
        world.after(time, |world| world.changed.notify());
    }
}

impl World {
    /// What the machines do, whatever becomes of any process.
    pub(crate) fn after(self: &Rc<Self>, time: u64, work: impl FnOnce(&Rc<Self>) + 'static) {
        let world = self.clone();
        Rc::<Process>::default().spawn(async move {
            sleep(time).await;
            work(&world);
        });
    }

    fn kill(&self, id: ServerId) {
        let server = self.servers.borrow_mut().remove(&id);
        server.inspect(|server| server.process.kill());
    }

    /// The kill may be slow, and the server may wake first.
    pub(crate) fn evict(self: &Rc<Self>, id: ServerId) {
        let members = &mut self.cluster.borrow_mut().members;
        if members.get_mut(&id).is_some_and(|it| !std::mem::replace(&mut it.is_superseded, true)) {
            self.after(random(0..2000 * MS), move |world| world.end(id));
        }
    }

    pub(crate) fn crash(self: &Rc<Self>, id: ServerId) {
        self.cluster.borrow_mut().crashed.insert(id);
        self.end(id);
    }

    /// The master hears of it later.
    fn end(self: &Rc<Self>, id: ServerId) {
        trace!("server {id} is gone");
        self.kill(id);
        self.after(long_time(), move |world| {
            world.cluster.borrow_mut().members.remove(&id);
            world.changed.notify();
        });
    }
}
