//! Aborts the job once a group has been short of instances for too long.

use std::time::Duration;

use sateen_sdk::{Event, Handler, Job, Params};

struct AbortOnTimeout {
    after: Duration,
}

impl Handler for AbortOnTimeout {
    type State = ();

    fn new(params: &mut Params) -> Self {
        let after = params.duration("after", "60s", "How long a group may be short");
        if after.is_zero() {
            params.refuse("after", "must be above zero, since every group starts out short");
        }
        Self { after }
    }

    fn handle(&self, _: &Event, _: Duration, job: &Job, (): &mut ()) -> Result<(), String> {
        let Some(short) = job.shortages().into_iter().min_by_key(|short| short.requested) else {
            // No group can be overdue sooner than this.
            job.check_again(self.after);
            return Ok(());
        };
        match self.after.saturating_sub(job.now().saturating_sub(short.requested)) {
            Duration::ZERO => job.abort(&format!(
                "`{}` has had {} of its {} instances for {:?}",
                short.group, short.actual, short.expected, self.after
            )),
            left => job.check_again(left),
        }
        Ok(())
    }
}

sateen_sdk::export_handler!(AbortOnTimeout);
