//! What the API server says of a launch's pod.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{API_PAUSE, PodLaunch};
use crate::kubernetes::api::Kind;
use crate::kubernetes::pods::{DELETED, Pod, Stage};
use crate::{Exit, Progress};

/// How long a pod may be unschedulable. A binding volume or a terminating pod causes that briefly.
const SCHEDULING_LIMIT: Duration = Duration::from_secs(5);
/// A deleted pod that outlasts its grace period by this long is on a lost node.
const OVERDUE: Duration = Duration::from_secs(15);

impl PodLaunch<'_> {
    /// Returns when the API server says that the pod has ended.
    pub(super) async fn watch(&self) -> Exit {
        let (pods, mut last) = (&self.cluster.pods, None);
        let (mut refused_since, mut deleted_since) = (None, None);
        loop {
            let changed = pods.changed.notified();
            // The watch may not have seen the pod yet, so only the API server can say it is gone.
            let pod = match pods.get(&self.name) {
                Some(pod) => Ok(Some(pod)),
                None => self
                    .cluster
                    .api
                    .get(Kind::POD, &self.name)
                    .await
                    .map(|it| it.map(|it| Rc::new(Pod::from(it)))),
            };
            match pod {
                Ok(None) => {
                    return Exit::Removed(self.removal.borrow().clone().unwrap_or(DELETED.into()));
                }
                Ok(Some(pod)) => {
                    let is_new =
                        !last.replace(pod.clone()).is_some_and(|last| Rc::ptr_eq(&last, &pod));
                    if is_new && let Some(exit) = self.take_in(&pod) {
                        return exit;
                    }
                    let is_overdue = |grace: Duration| {
                        deleted_since.get_or_insert_with(Instant::now).elapsed()
                            > grace.saturating_add(OVERDUE)
                    };
                    if pod.grace.is_some_and(is_overdue) {
                        return Exit::Removed("was lost with its node".into());
                    }
                    match &pod.stage {
                        Stage::Unschedulable(why) if self.node.is_some() => {
                            if refused_since.get_or_insert_with(Instant::now).elapsed()
                                >= SCHEDULING_LIMIT
                            {
                                return Exit::Unscheduled(why.clone());
                            }
                        }
                        _ => refused_since = None,
                    }
                }
                Err(_) => sleep(API_PAUSE).await,
            }
            let _ = timeout(API_PAUSE, changed).await;
        }
    }

    fn take_in(&self, pod: &Pod) -> Option<Exit> {
        if pod.removal.is_some() {
            self.removal.send_replace(pod.removal.clone());
        }
        if !pod.node.is_empty() && !self.is_started.get() {
            (self.tell)(Progress::Landed(pod.node.clone()));
        }
        match &pod.stage {
            Stage::Ended(exit) => return Some(exit.clone()),
            Stage::Running(address) => {
                self.channel.revision.set(self.channel.revision.get().or(Some(0)));
                self.address.send_replace(Some(*address));
                self.hold("its pod is getting the job's files".into());
            }
            Stage::Unschedulable(why) => self.hold(format!("its pod cannot be scheduled: {why}")),
            Stage::Starting(why) | Stage::Unpulled(why) | Stage::Stuck(why) => {
                self.hold(why.clone())
            }
        }
        None
    }
}
