//! Aborts the job after too many failures. `cargo doc -p sateen-sdk --open` shows what else a
//! handler can see and do.

use std::time::Duration;

use sateen_sdk::{Event, Handler, Job, Params, log};

struct Plugin {
    limit: i64,
}

impl Handler for Plugin {
    /// The host keeps it from one event to the next. Here, it counts the failures.
    type State = i64;

    /// Reading a parameter declares it, with its default, range and help.
    fn new(params: &mut Params) -> Self {
        Self { limit: params.integer("limit", 10, 1.., "Failures that end the job") }
    }

    fn handle(&self, event: &Event, _: Duration, job: &Job, count: &mut i64) -> Result<(), String> {
        if let Event::ContainerStopped { container, failed: true, how } = event {
            *count += 1;
            log(&format!("failure {count}: {}/{} {how}", container.group, container.instance));
            if *count >= self.limit {
                job.abort("too many containers have failed");
            }
        }
        Ok(())
    }
}

sateen_sdk::export_handler!(Plugin);
