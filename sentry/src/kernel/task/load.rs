//! The load averages. They are worked out from CPU time when someone asks, so that an idle sandbox needs no
//! timer; time spent waiting for a core is not seen.

use crate::kernel::prelude::*;
use std::time::Duration;

const PERIODS_IN_SECONDS: [f64; 3] = [60.0, 300.0, 900.0];

#[derive(Default)]
pub struct Load {
    /// The uptime and the sandbox's CPU time when the averages were last brought up to date.
    uptime: Duration,
    used: Duration,
    averages: [f64; 3],
}

impl Load {
    pub fn since(uptime: Duration) -> Self {
        Self { uptime, ..Self::default() }
    }

    fn advance(&mut self, uptime: Duration, used: Duration) -> [f64; 3] {
        let elapsed = uptime.saturating_sub(self.uptime).as_secs_f64();
        if elapsed > 0.0 {
            let busy = used.saturating_sub(self.used).as_secs_f64() / elapsed;
            for (average, period) in self.averages.iter_mut().zip(PERIODS_IN_SECONDS) {
                *average = busy + (*average - busy) * (-elapsed / period).exp();
            }
            (self.uptime, self.used) = (uptime, used);
        }
        self.averages
    }
}

impl Kernel {
    /// Over one, five and fifteen minutes.
    pub(crate) fn load_averages(&self) -> [f64; 3] {
        let used = self.tasks.lock().cpu_time().total();
        self.load.lock().advance(platform::runtime::Instant::now().0, used)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_load_gives_the_same_average_however_often_it_is_read() {
        let at = |load: &mut Load, seconds| {
            load.advance(Duration::from_secs(seconds), Duration::from_secs(2 * seconds))[0]
        };
        let mut watched = Load::default();
        let often = (1..=60).map(|second| at(&mut watched, second)).fold(0.0, f64::max);
        assert!((often - at(&mut Load::default(), 60)).abs() < 1e-9);
        assert!((often - 1.264).abs() < 1e-3);
    }
}
