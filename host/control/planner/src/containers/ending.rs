//! How a job ends: its groups stop in the reverse of their order, their trainers' last steps are
//! settled, a checkpoint is saved, and the servers stop.

use sateen_model::Refusal;
use sateen_spec::{Condition, SERVERS};
use sateen_status::JobState;

use super::group::Group;
use super::{Action, Ending, Planner, Task};

impl Planner {
    pub(super) fn end(&mut self, ending: Ending, reason: Option<String>) {
        if self.ending.as_ref().is_none_or(|(earlier, _)| ending > *earlier) {
            self.ending = Some((ending, reason));
        }
        let instances = self.groups.iter_mut().flat_map(|group| &mut group.instances);
        for instance in instances {
            instance.requested = None;
            if instance.life().is_none() {
                instance.retire(self.now);
            }
        }
    }

    pub(super) fn stop(&mut self, force: bool) {
        self.force |= force;
        // A job that has completed stays completed, unless a forced stop costs it its checkpoint.
        if self.ending.is_none() || (force && self.save != Task::Done) {
            self.end(Ending::Stopped, None);
        }
    }

    pub(super) fn broken(&mut self, reason: String) {
        // Servers that were told to stop are expected to go silent, so that is no failure.
        let mut servers = self.group(SERVERS).into_iter().flat_map(|servers| &servers.instances);
        if servers.any(|it| it.life().is_some_and(|life| life.stopping.is_none())) {
            self.end(Ending::Broken, Some(reason));
        }
    }

    pub(super) fn saved(&mut self, saved: Result<(), String>) {
        // The outcome is stale if the job has gone back to a checkpoint meanwhile.
        if self.save != Task::Begun {
            return;
        }
        self.save = Task::Done;
        if let (Err(reason), false) = (saved, self.force) {
            self.end(Ending::Failed, Some(reason));
        }
    }

    pub(super) fn end_if_due(&mut self) {
        if self.is_ending() {
            return;
        }
        let others = self.groups.iter().filter(|group| !group.is_servers());
        // A job of nothing but services runs until they exit, and one of servers until it is stopped.
        let only_services = others.clone().all(|group| group.spec.service);
        let mut awaited = others.filter(|group| only_services || !group.spec.service);
        let is_over = |it: &Group| it.is(Condition::Completed) && (it.size > 0 || !it.spec.service);
        let has_only_servers = self.groups.iter().all(Group::is_servers);
        if !has_only_servers && self.changes.is_idle() && awaited.all(is_over) {
            self.complete();
        } else if !self.is_ready() && self.now >= self.start_limit.unwrap_or(self.timeout) {
            let limit = self.timeout;
            let reason =
                format!("the servers were not ready within {limit:?} (`training.timeout`)");
            self.end(Ending::Broken, Some(reason));
        }
    }

    /// Completes the job once the handlers catch up. The last exit may make one abort or extend it.
    fn complete(&mut self) {
        match &mut self.handler_progress {
            Some((asked, seen)) if *seen < self.events => {
                if std::mem::replace(asked, self.events) < self.events {
                    self.actions.push(Action::AwaitHandlers(self.events));
                }
            }
            _ => self.end(Ending::Completed, None),
        }
    }

    pub(super) fn wind_down(&mut self) {
        self.drop_changes();
        let alive = self.groups.iter().filter(|group| group.is_alive());
        let Some(last) = alive.map(|group| group.depth).max() else { return };
        if last == 0 && !self.force && self.is_ready() && !self.is_broken() {
            let settling =
                self.groups.iter().flat_map(|it| &it.instances).any(|it| it.settling.is_some());
            if !settling && self.save.begin() {
                let completed = matches!(self.ending, Some((Ending::Completed, _)));
                self.actions.push(Action::Save { completed });
            }
            if self.save != Task::Done {
                return;
            }
        }
        let due = self.groups.iter_mut().filter(|group| self.force || group.depth == last);
        due.flat_map(|group| &mut group.instances).for_each(|instance| instance.retire(self.now));
    }

    pub fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    pub fn is_saving_last(&self) -> bool {
        self.save == Task::Begun && self.is_serving()
    }

    /// Whether a job that has lost its shards may rewind and train again. An ending job may if it
    /// was about to save as completed, or if an optimizer's `fault` has failed its trainers.
    pub fn may_rewind(&self, fault: bool) -> bool {
        match self.ending {
            None | Some((Ending::Completed, _)) => true,
            Some((Ending::Failed, _)) => fault,
            Some(_) => false,
        }
    }

    pub fn is_broken(&self) -> bool {
        matches!(self.ending, Some((Ending::Broken, _)))
    }

    pub fn reason(&self) -> Option<&str> {
        self.ending.as_ref()?.1.as_deref()
    }

    pub fn ending_refusal(&self) -> Refusal {
        let reason = self.reason().map(|reason| format!(": {reason}"));
        Refusal::Failed(format!("the job is ending{}", reason.unwrap_or_default()))
    }

    /// How the job has ended, once no container is left.
    pub fn outcome(&self) -> Option<JobState> {
        let (ending, _) =
            self.ending.as_ref().filter(|_| !self.groups.iter().any(Group::is_alive))?;
        Some(match ending {
            Ending::Completed => JobState::Completed,
            Ending::Stopped => JobState::Stopped,
            Ending::Failed | Ending::CannotTrain | Ending::Broken => JobState::Failed,
        })
    }
}
