//! A job's history, thinned so that a run of any length fits a chart.

use std::collections::BTreeMap;

use sateen_status::Sample;
use serde_json::{Value, json};

const MAX_POINTS: usize = 2000;
/// The number of newest points, which are never thinned.
const RECENT_POINTS: usize = 500;

/// Columns of equal length. NaN marks a metric that was not reported, or was not finite.
#[derive(Default)]
pub(crate) struct Curves {
    times: Vec<f64>,
    steps: Vec<u64>,
    metrics: BTreeMap<String, Vec<f64>>,
}

impl Curves {
    pub(crate) fn add(&mut self, Sample { time, step, mut metrics }: Sample) {
        for name in metrics.keys() {
            self.metrics.entry(name.clone()).or_insert_with(|| vec![f64::NAN; self.times.len()]);
        }
        for (name, values) in &mut self.metrics {
            values.push(metrics.remove(name).flatten().unwrap_or(f64::NAN));
        }
        // Keeps times increasing, though a clock can be set back or a master can change machines.
        self.times.push(self.times.last().map_or(time, |last| time.max(last + 0.001)));
        self.steps.push(step);
        if self.times.len() > MAX_POINTS {
            self.thin();
        }
    }

    /// Thins older points to an even spread in time. A dropped value fills a gap in the next point.
    fn thin(&mut self) {
        let older = self.times.len() - RECENT_POINTS;
        // The bucket width is a power of two, so each thinning keeps all or half of the borders.
        let stretch =
            ((self.times[older] - self.times[0]) / (MAX_POINTS / 2) as f64).log2().ceil().exp2();
        let stretch_of = |at: usize| ((self.times[at] - self.times[0]) / stretch) as u64;
        let stays = |at: usize| at == 0 || at >= older || stretch_of(at) != stretch_of(at + 1);
        let stays = Vec::from_iter((0..self.times.len()).map(stays));
        for values in self.metrics.values_mut() {
            for at in (0..older).filter(|&at| !stays[at]) {
                if values[at + 1].is_nan() {
                    values[at + 1] = values[at];
                }
            }
            keep(values, &stays);
        }
        keep(&mut self.times, &stays);
        keep(&mut self.steps, &stays);
    }

    pub(crate) fn with(&self, metric: &str) -> Value {
        let values = self.metrics.get(metric).cloned();
        let values = values.unwrap_or_else(|| vec![f64::NAN; self.times.len()]);
        json!({"time": self.times, "step": self.steps, "value": values})
    }
}

fn keep<T>(column: &mut Vec<T>, stays: &[bool]) {
    let mut stays = stays.iter();
    column.retain(|_| stays.next() == Some(&true));
}

#[cfg(test)]
mod tests {
    use sateen_journal::JournalReader;

    use super::*;

    #[test]
    fn a_long_run_keeps_its_span_its_latest_detail_and_a_value_that_came_once() {
        let mut curves = Curves::default();
        for step in 0..100_000 {
            let metrics = (step == 77).then(|| ("auc".into(), Some(0.5))).into_iter().collect();
            curves.add(Sample { time: step as f64, step, metrics });
        }
        let steps = &curves.steps;
        assert!(steps.len() <= MAX_POINTS && steps[0] == 0);
        assert!(steps.ends_with(&Vec::from_iter(99_500..100_000)));
        assert!(steps.windows(2).all(|pair| pair[1] - pair[0] <= 128));
        assert_eq!(Vec::from_iter(curves.metrics["auc"].iter().filter(|it| !it.is_nan())), [&0.5]);
    }

    #[test]
    fn a_released_history_is_read() {
        let path =
            concat!(env!("CARGO_MANIFEST_DIR"), "/../../../tests/fixtures/released/history-1");
        let (mut history, mut curves) = (JournalReader::new(path.as_ref()), Curves::default());
        std::iter::from_fn(|| history.read()).for_each(|sample| curves.add(sample));
        let time = [1798379000.25, 1798379000.75, 1798379001.25];
        assert_eq!(
            curves.with("loss"),
            json!({"time": time, "step": [0, 40, 90], "value": [null, 0.5, null]})
        );
    }
}
