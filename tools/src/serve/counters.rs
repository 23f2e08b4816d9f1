//! What the server has done, in Prometheus's text format.

use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::time::Duration;

/// In seconds.
const BUCKETS: [f64; 9] = [0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, f64::INFINITY];

#[derive(Default)]
pub struct Counters(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    requests: BTreeMap<(&'static str, u16), u64>,
    events: BTreeMap<&'static str, u64>,
    starts: [u64; BUCKETS.len()],
    start_time: Duration,
}

/// How many sandboxes there are now, and may be.
pub struct Gauges {
    pub running: usize,
    pub paused: usize,
    pub capacity: usize,
}

/// Each sample is what follows the name, and the value.
fn family(name: &str, kind: &str, help: &str, samples: impl IntoIterator<Item = (String, f64)>) -> String {
    let samples = samples.into_iter().map(|(rest, value)| format!("cloison_{name}{rest} {value}\n"));
    format!("# HELP cloison_{name} {help}\n# TYPE cloison_{name} {kind}\n{}", String::from_iter(samples))
}

impl Counters {
    pub fn add_request(&self, service: &'static str, status: u16) {
        *self.0.lock().requests.entry((service, status)).or_default() += 1;
    }

    pub fn add_event(&self, event: &'static str) {
        *self.0.lock().events.entry(event).or_default() += 1;
    }

    pub fn add_start(&self, time: Duration) {
        let counts = &mut *self.0.lock();
        counts.start_time += time;
        let buckets = counts.starts.iter_mut().zip(BUCKETS);
        buckets.filter(|(_, bound)| time.as_secs_f64() <= *bound).for_each(|(count, _)| *count += 1);
    }

    pub fn render(&self, Gauges { running, paused, capacity }: Gauges) -> String {
        let Counts { requests, events, starts, start_time } = &*self.0.lock();
        let states = [("running", running), ("paused", paused)];
        let states = states.map(|(state, count)| (format!("{{state=\"{state}\"}}"), count as f64));
        let events = events.iter().map(|(event, count)| (format!("{{event=\"{event}\"}}"), *count as f64));
        let requests = requests.iter().map(|((service, status), count)| {
            (format!("{{service=\"{service}\",status=\"{status}\"}}"), *count as f64)
        });
        let bucket = |(bound, count): (&f64, &u64)| {
            (format!("_bucket{{le=\"{}\"}}", bound.to_string().replace("inf", "+Inf")), *count as f64)
        };
        let totals =
            [("_sum".into(), start_time.as_secs_f64()), ("_count".into(), starts[BUCKETS.len() - 1] as f64)];
        let starts = BUCKETS.iter().zip(starts).map(bucket).chain(totals);
        [
            family("sandboxes", "gauge", "Sandboxes that exist.", states),
            family("max_sandboxes", "gauge", "How many may run.", [(String::new(), capacity as f64)]),
            family("sandbox_events_total", "counter", "What has happened to sandboxes.", events),
            family("requests_total", "counter", "Requests that have been answered.", requests),
            family("start_seconds", "histogram", "The time to start or restore a sandbox.", starts),
        ]
        .concat()
    }
}
