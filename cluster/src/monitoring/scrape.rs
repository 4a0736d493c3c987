//! Series that are read from their owner at each scrape, and so come and go with what they describe.

use std::fmt;

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
};

use super::{Histogram, label_value};

/// One scrape's output.
pub struct Scrape<'a>(DescriptorEncoder<'a>);

/// Things that each have one series of a metric.
pub struct Rows<T>(Vec<(Vec<(&'static str, String)>, T)>);

impl<T, const N: usize, V: AsRef<str>> FromIterator<([(&'static str, V); N], T)> for Rows<T> {
    fn from_iter<I: IntoIterator<Item = ([(&'static str, V); N], T)>>(rows: I) -> Self {
        let escaped = |(name, value): (_, V)| (name, label_value(value.as_ref()));
        Self(rows.into_iter().map(|(labels, row)| (labels.map(escaped).into(), row)).collect())
    }
}

impl<T> Rows<T> {
    /// One series, with no label.
    pub fn single(row: T) -> Self {
        Self(vec![(Vec::new(), row)])
    }
}

impl Scrape<'_> {
    pub fn gauge<T>(&mut self, rows: &Rows<T>, name: &str, help: &str, read: impl Fn(&T) -> f64) -> fmt::Result {
        self.family(rows, (name, help, MetricType::Gauge), |row, series| match read(row) {
            whole if whole.fract() == 0.0 => ConstGauge::new(whole as i64).encode(series),
            value => ConstGauge::new(value).encode(series),
        })
    }

    /// `name` gains `_total`.
    pub fn counter<T>(&mut self, rows: &Rows<T>, name: &str, help: &str, read: impl Fn(&T) -> f64) -> fmt::Result {
        self.family(rows, (name, help, MetricType::Counter), |row, series| match read(row) {
            whole if whole.fract() == 0.0 => ConstCounter::new(whole as u64).encode(series),
            value => ConstCounter::new(value).encode(series),
        })
    }

    pub fn histogram<T>(&mut self, rows: &Rows<T>, name: &str, help: &str, read: fn(&T) -> &Histogram) -> fmt::Result {
        self.family(rows, (name, help, MetricType::Histogram), |row, series| read(row).encode(series))
    }

    fn family<T>(
        &mut self,
        rows: &Rows<T>,
        (name, help, kind): (&str, &str, MetricType),
        write: impl Fn(&T, MetricEncoder) -> fmt::Result,
    ) -> fmt::Result {
        if rows.0.is_empty() {
            return Ok(());
        }
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        if let [(labels, row)] = &rows.0[..]
            && labels.is_empty()
        {
            return write(row, family);
        }
        rows.0.iter().try_for_each(|(labels, row)| write(row, family.encode_family(labels)?))
    }
}

pub(super) struct Source<F>(pub F);

impl<F> fmt::Debug for Source<F> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Source")
    }
}

impl<F: Fn(&mut Scrape) -> fmt::Result + Send + Sync + 'static> Collector for Source<F> {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        self.0(&mut Scrape(encoder))
    }
}
