//! Changes to another optimizer at a given step, and from then on halves its rate whenever a
//! reported loss has stalled. It saves a checkpoint with each halving.

use std::time::Duration;

use sateen_sdk::{Event, Handler, Job, Params, log};

struct Plateau {
    optimizer: String,
    plugin: String,
    lr: f64,
    step: u64,
    metric: String,
    patience: u64,
    every: Duration,
}

impl Handler for Plateau {
    /// The lowest loss, and the step from which patience counts.
    type State = Option<(f64, u64)>;

    fn new(params: &mut Params) -> Self {
        Self {
            optimizer: params.text("optimizer", "default", "The job's optimizer to change"),
            plugin: params.text("plugin", "adam", "What it becomes"),
            lr: params.number("lr", 0.01, 0.0.., "The first rate of that plugin"),
            step: params.integer("step", 100, 0.., "The step with which that plugin begins") as u64,
            metric: params.text("metric", "loss", "A metric that should fall"),
            patience: params.integer("patience", 200, 1.., "Steps without a new low") as u64,
            every: params.duration("every", "1s", "How often to look at the metric"),
        }
    }

    fn handle(
        &self,
        event: &Event,
        _: Duration,
        job: &Job,
        lowest: &mut Self::State,
    ) -> Result<(), String> {
        match event {
            Event::Started => {
                let rate = self.lr.to_string();
                job.swap_at(self.step, &self.optimizer, &self.plugin, &[("lr", &rate)]);
            }
            Event::Timer => {
                let now = job.metric(&self.metric).filter(|_| job.step() >= self.step);
                match (now, *lowest) {
                    (Some(now), Some((low, since))) if now >= low => {
                        if job.step() >= since + self.patience {
                            log(&format!("`{}` has stalled at {low}", self.metric));
                            *lowest = Some((low, job.step()));
                            let rate =
                                job.plugin_number(&self.optimizer, "lr").ok_or("it has no `lr`")?;
                            job.checkpoint();
                            job.swap(
                                &self.optimizer,
                                &self.plugin,
                                &[("lr", &(rate / 2.0).to_string())],
                            );
                        }
                    }
                    (Some(now), _) => *lowest = Some((now, job.step())),
                    (None, _) => {}
                }
            }
            _ => return Ok(()),
        }
        job.check_again(self.every);
        Ok(())
    }
}

sateen_sdk::export_handler!(Plateau);
