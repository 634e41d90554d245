//! Attached groups, whose processes something else starts.
//!
//! Such an instance waits until a process asks for its place, and that is its launch. Where a
//! container would get a signal, the launch simply ends, and the process is refused from then on.

use sateen_model::{Applicant, ContainerId, Exit, Refusal, unknown_instance};

use super::instance::{LiveLaunch, Phase};
use super::{Planner, Time};

/// How far a request for a place has come, unless it must wait for another plan.
pub enum Attaching {
    /// The place's last process is let go. The request must be made again.
    Vacated,
    /// The process has this launch.
    Attached(u64),
}

impl Planner {
    pub fn is_attached(&self, group: &str) -> bool {
        self.group(group).is_some_and(|group| group.spec.attached)
    }

    pub fn attach(
        &mut self,
        id: &ContainerId,
        applicant: &Applicant,
        now: Time,
    ) -> Result<Option<Attaching>, Refusal> {
        self.now = now;
        let place = self.check_applicant(id, applicant)?;
        let group = &self.groups[place];
        let instance = &group.instances[id.instance as usize];
        match instance.life().and_then(|life| life.applicant.as_ref()) {
            Some(holder) if holder.mark == applicant.mark => {
                return Ok(Some(Attaching::Attached(instance.launch)));
            }
            Some(Applicant { is_watched: true, pid, .. }) => {
                return Err(Refusal::Invalid(format!(
                    "{id} is process {pid}, which started the job"
                )));
            }
            Some(_) => {
                let Applicant { pid, host, .. } = applicant;
                self.exited(
                    id,
                    &Exit::Removed(format!("was replaced by process {pid} on `{host}`")),
                );
                return Ok(Some(Attaching::Vacated));
            }
            None if !group.started || instance.settling.is_some() => return Ok(None),
            None => {}
        }
        let node = self.node_named(&applicant.host);
        let life = LiveLaunch { applicant: Some(applicant.clone()), ..LiveLaunch::new(node, now) };
        self.launch(place, id.instance as usize, life);
        self.launched(id, applicant.pid);
        Ok(Some(Attaching::Attached(self.launches)))
    }

    /// Returns the index of the group, if the applicant can have a place in it.
    fn check_applicant(&self, id: &ContainerId, applicant: &Applicant) -> Result<usize, Refusal> {
        let (place, name) = (self.find(&id.group)?, &id.group);
        let size = self.groups[place].size;
        match applicant.ranks {
            _ if self.is_ending() => Err(self.ending_refusal()),
            _ if !self.is_attached(name) => Err(Refusal::Invalid(format!(
                "Sateen starts the processes of `{name}` itself; for others to join, its group \
                 needs `attached = true` in place of a `command`"
            ))),
            Some(ranks) if ranks != size => Err(Refusal::Invalid(format!(
                "WORLD_SIZE, or the number of srun's tasks, is {ranks}, but `{name}` has \
                 `instances = {size}`; make them agree"
            ))),
            _ if id.instance >= size => Err(unknown_instance(name, id.instance, size)),
            _ => Ok(place),
        }
    }

    pub(super) fn lease_lapsed(&mut self, id: &ContainerId) {
        let holder = self.instance(id).and_then(|it| it.life()?.applicant.as_ref());
        if holder.is_some_and(|holder| !holder.is_watched) {
            self.exited(id, &Exit::Removed("lost its lease, since its heartbeats stopped".into()));
        }
    }

    /// Ends the attached launches that are due for a signal. Returns whether there were any.
    pub(super) fn let_go_of_attached(&mut self) -> bool {
        let mut due = Vec::new();
        for group in self.groups.iter_mut().filter(|group| group.spec.attached) {
            for (instance, number) in group.instances.iter_mut().zip(0..) {
                if let Some(life) = instance.life_mut()
                    && life.signal(group.spec.stop_grace, self.force, self.now).is_some()
                {
                    due.push((ContainerId::new(&group.spec.name, number), life.rewinds));
                }
            }
        }
        for (id, rewinds) in &due {
            let why = match () {
                () if self.is_ending() => "the job is ending",
                () if *rewinds => "the job goes back to a checkpoint",
                () => "its group is restarted or scaled",
            };
            self.exited(id, &Exit::Removed(format!("was let go, since {why}")));
        }
        !due.is_empty()
    }

    /// What a process is told whose attached launch has ended.
    pub(super) fn why_detached(&self, id: &ContainerId) -> Option<String> {
        let instance = self.instance(id).filter(|_| self.is_attached(&id.group))?;
        let how = &instance.last.as_ref()?.how;
        Some(match (&instance.phase, self.reason()) {
            (_, Some(reason)) => format!("{id} {how}; the job has failed: {reason}"),
            (Phase::Waiting(_), _) => format!(
                "{id} {how}; restart this process to attach again, or with `resume=` if it started the job"
            ),
            _ => format!("{id} {how}"),
        })
    }
}
