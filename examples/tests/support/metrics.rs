//! One scrape of `/metrics`.

#[derive(Debug)]
pub(crate) struct Metrics(pub(crate) String);

impl Metrics {
    /// Adds up the series of `name` that have all these labels. A series that is absent counts as 0.
    pub(crate) fn sum(&self, name: &str, labels: &[(&str, &str)]) -> u64 {
        let wanted = |series: &str| {
            series.split('{').next() == Some(name)
                && labels
                    .iter()
                    .all(|(label, value)| series.contains(&format!("{label}={value:?}")))
        };
        let samples = self.0.lines().filter_map(|line| line.rsplit_once(' '));
        samples
            .filter(|(series, _)| wanted(series))
            .map(|(series, value)| {
                value.parse::<u64>().unwrap_or_else(|_| panic!("{series} is {value}"))
            })
            .sum()
    }
}
