//! Starts, dismisses and restarts trainers, and tells the roster of each.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use sateen_model::{Epoch, Refusal, Request, Trainer};
use sateen_protocol::unless;

use super::Master;
use crate::Event;
use crate::job::{MAX_TRAINERS, trainer_id};
use crate::network::long_time;
use crate::runtime::{Process, count, fail, sleep, trace};
use crate::trainer;
use crate::waiting::Notify;

/// What a master would store about them.
pub(crate) struct Trainers {
    /// The members of the first step.
    first: u64,
    wanted: Cell<u64>,
    instances: [Instance; MAX_TRAINERS as usize],
    changed: Notify,
}

#[derive(Default)]
struct Instance {
    state: Cell<State>,
    incarnation: Cell<u32>,
    is_dismissed: Cell<bool>,
    process: RefCell<Rc<Process>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    /// The roster does not wait for it.
    #[default]
    Absent,
    /// The roster may.
    Expected,
    Running,
    /// The roster is still to hear of it.
    Exited {
        has_succeeded: bool,
    },
    Succeeded,
}

impl Trainers {
    pub(crate) fn new(first: u64) -> Self {
        let (instances, changed) = Default::default();
        let trainers = Self { first, wanted: first.into(), instances, changed };
        trainers.start_over();
        trainers
    }

    pub(super) fn first(&self) -> u64 {
        self.first
    }

    pub(crate) fn start_over(&self) {
        for (instance, number) in self.instances.iter().zip(0..) {
            instance.process.take().kill();
            instance.state.set(if number < self.first { State::Expected } else { State::Absent });
        }
    }

    pub(crate) fn scale(&self, wanted: u64) {
        self.wanted.set(wanted);
        self.changed.notify();
    }

    /// Each with its instance.
    pub(crate) fn running(&self) -> impl Iterator<Item = (u32, Rc<Process>)> {
        let all = (0..).zip(&self.instances).filter(|(_, it)| it.state.get() == State::Running);
        all.map(|(number, instance)| (number, instance.process.borrow().clone()))
    }

    /// Whether it runs, and was not asked to leave.
    pub(crate) fn stays(&self, trainer: Trainer) -> bool {
        let it = &self.instances[trainer.id.instance as usize];
        (it.state.get(), it.incarnation.get(), it.is_dismissed.get())
            == (State::Running, trainer.incarnation, false)
    }

    pub(crate) fn exit(&self, instance: u32, has_succeeded: bool) {
        let instance = &self.instances[instance as usize];
        instance.process.take().kill();
        instance.state.set(State::Exited { has_succeeded });
        self.changed.notify();
    }

    /// Its container lives on, so the roster hears only of its next incarnation.
    pub(crate) fn reconnect(&self, instance: u32) {
        self.exit(instance, false);
        self.instances[instance as usize].state.set(State::Expected);
    }

    pub(crate) fn are_done(&self) -> bool {
        self.instances.iter().zip(0..).all(|(instance, number)| match instance.state.get() {
            State::Absent => number >= self.wanted.get(),
            state => state == State::Succeeded,
        })
    }
}

impl Master {
    pub(super) fn tend_trainers(self: &Rc<Self>) {
        for number in 0..MAX_TRAINERS {
            let master = self.clone();
            self.process.spawn(async move {
                master.router.later_than(Epoch::default()).await;
                let Err(refusal) = master.tend(number).await;
                fail(format!("the roster refuses the master about trainer {number}: {refusal}"));
            });
        }
    }

    async fn tend(&self, number: u64) -> Result<std::convert::Infallible, Refusal> {
        let all = &self.world.trainers;
        let Instance { state, incarnation, is_dismissed, process } =
            &all.instances[number as usize];
        loop {
            let mut trainer = Trainer { id: trainer_id(number), incarnation: incarnation.get() };
            let is_wanted = number < all.wanted.get() && !is_dismissed.get();
            match state.get() {
                State::Absent | State::Expected if is_wanted => {
                    sleep(long_time() / 4).await;
                    trainer.incarnation += 1;
                    incarnation.set(trainer.incarnation);
                    state.set(State::Expected);
                    let step = self.ask(Request::Admit(trainer)).await?.step();
                    trace!("{} joins as {} in step {step}", trainer.id, trainer.incarnation);
                    process.replace(trainer::start(
                        &self.world,
                        trainer,
                        step,
                        &self.router.map()?,
                    ));
                    state.set(State::Running);
                }
                State::Expected => {
                    is_dismissed.set(true);
                    state.set(State::Exited { has_succeeded: false });
                }
                State::Running if !is_wanted => {
                    is_dismissed.set(true);
                    let exit = all.changed.until(|| (state.get() != State::Running).then_some(()));
                    unless(exit, self.ask(Request::Dismiss(trainer))).await.transpose()?;
                    count(Event::Dismissal);
                    all.exit(trainer.id.instance, false);
                }
                State::Exited { has_succeeded } => {
                    // Once the roster may have heard that it leaves, a successor must say the same.
                    is_dismissed.set(!is_wanted);
                    let leaves = has_succeeded || !is_wanted;
                    self.ask(Request::Exit { trainer, leaves, retracts: false }).await?;
                    trace!("{} has exited, and leaves: {leaves}", trainer.id);
                    is_dismissed.set(false);
                    state.set(match (has_succeeded, leaves) {
                        (true, _) => State::Succeeded,
                        (false, true) => State::Absent,
                        (false, false) => State::Expected,
                    });
                }
                State::Absent if is_dismissed.get() => is_dismissed.set(false),
                State::Absent | State::Running | State::Succeeded => all.changed.notified().await,
            }
        }
    }
}
