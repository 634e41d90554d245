//! Shows each server the stored map and plan, brings its reports, and asks the roster for switches.

use std::rc::Rc;

use sateen_model::{Epoch, Report, Request, ServerId};
use sateen_protocol::Link;

use super::Master;
use crate::driver::Wire;
use crate::runtime::fail;
use crate::server::Server;

impl Master {
    pub(super) fn attend(self: &Rc<Self>, server: ServerId) {
        self.process.spawn(self.clone().listen(server));
        self.process.spawn(self.clone().show_maps(server));
        self.process.spawn(self.clone().show_plans(server));
    }

    async fn listen(self: Rc<Self>, id: ServerId) {
        let (epoch, mut seen) = (self.epoch, None);
        while self.world.cluster.borrow().has(id) {
            let last = seen.take();
            let ask = async |link: &Wire| link.report(epoch, last.as_ref()).await;
            if let Some(report) = self.call(id, ask).await {
                seen = Some(report.server_state.clone());
                let fleet = &mut *self.fleet.borrow_mut();
                let is_on_probation =
                    fleet.optimizers().by_name.values().any(|it| it.stack.len() > 1);
                let is_news = |last: &Report| {
                    last.server_state != report.server_state
                        || (is_on_probation && last.step != report.step)
                };
                if fleet.report(id).is_none_or(is_news) || !fleet.census().is_settled {
                    self.world.changed.notify();
                }
                fleet.heard(id, report);
            }
        }
    }

    async fn show_maps(self: Rc<Self>, id: ServerId) {
        let mut has = Epoch::default();
        while self.world.cluster.borrow().has(id) {
            let map = self.router.later_than(has).await;
            has = self
                .call(id, async |link| link.exchange(&map).await)
                .await
                .map_or(has, |_| map.epoch());
        }
    }

    async fn show_plans(self: Rc<Self>, id: ServerId) {
        let (epoch, mut has) = (self.epoch, 0);
        while self.world.cluster.borrow().has(id) {
            let later =
                || Some(self.shown.borrow().as_ref()?.0.clone()).filter(|it| it.revision > has);
            let plan = self.world.shown.until(later).await;
            let revision = plan.revision;
            let show = async move |server: &Rc<Server>| server.follow(epoch, &plan).await;
            has = self.call(id, async |link| link.run(show).await).await.map_or(has, |()| revision);
        }
    }

    pub(super) async fn switch(self: Rc<Self>) {
        let mut made = 0;
        self.router.later_than(Epoch::default()).await;
        loop {
            let due = || self.shown.borrow().as_ref()?.1.clone().filter(|it| it.number > made);
            let switch = self.world.shown.until(due).await;
            made = switch.number;
            match self.ask(Request::Switch(switch)).await {
                Ok(reply) => self.fleet.borrow_mut().switched(made, reply.step()),
                Err(refusal) => fail(format!("the roster refuses a switch: {refusal}")),
            }
            self.world.changed.notify();
        }
    }
}
