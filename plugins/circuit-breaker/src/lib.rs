//! Aborts the job when its containers, taken together, fail too often.

use std::time::Duration;

use sateen_sdk::{Event, Handler, Job, Params};

/// Their times must fit a handler's state.
const MOST_FAILURES: i64 = 10_000;

struct CircuitBreaker {
    failures: usize,
    window: Duration,
}

impl Handler for CircuitBreaker {
    /// The times of the failures within the window.
    type State = Vec<Duration>;

    fn new(params: &mut Params) -> Self {
        let failures = params.integer("failures", 5, 1..=MOST_FAILURES, "Failures that abort");
        let window = params.duration("window", "60s", "The time that they must fall within");
        Self { failures: failures as usize, window }
    }

    fn handle(
        &self,
        event: &Event,
        time: Duration,
        job: &Job,
        recent: &mut Self::State,
    ) -> Result<(), String> {
        let Event::ContainerStopped { container, failed: true, how } = event else { return Ok(()) };
        recent.retain(|&earlier| time.saturating_sub(earlier) <= self.window);
        recent.push(time);
        if recent.len() >= self.failures {
            job.abort(&format!(
                "{} failures within {:?}; last, {}/{} {how}",
                self.failures, self.window, container.group, container.instance
            ));
            recent.clear();
        }
        Ok(())
    }
}

sateen_sdk::export_handler!(CircuitBreaker);
