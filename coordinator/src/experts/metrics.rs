//! The experts' series at `/metrics`. They are read from the replicas at each scrape, so they come and go with them.

use std::fmt;

use flotilla_cluster::monitoring::{Metrics, label_value};
use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder, NoLabelSet},
    metrics::MetricType::{self, Counter, Gauge},
};

use super::{Desk, imbalance, rank_loads};
use crate::service::Service;

/// Labels beyond the model and the replica, and a value.
type Samples = Vec<(Vec<(&'static str, usize)>, f64)>;
type Read = fn(&Desk) -> Samples;

const SERIES: [(&str, &str, MetricType, Read); 7] = [
    ("expert_tokens", "Tokens that chose an expert", Counter, |desk| {
        by_layer(desk, "expert", desk.books().totals.0.iter().map(|layer| layer.iter().map(|&tokens| tokens as f64)))
    }),
    ("expert_rank_tokens", "Tokens that chose one of an expert rank's experts", Counter, |desk| {
        by_layer(desk, "rank", desk.books().rank_totals.iter().map(|layer| layer.iter().copied()))
    }),
    ("expert_imbalance", "The busiest expert rank's load over the mean, for recent tokens", Gauge, |desk| {
        let books = desk.books();
        let layers = books.held.iter().zip(&books.recent.0);
        let sample = |(held, tokens): (_, &Vec<u64>)| imbalance(&rank_loads(held, tokens)).zip(Some(held.layer));
        layers.filter_map(sample).map(|(value, layer)| (vec![("layer", layer)], value)).collect()
    }),
    ("expert_layer_passes", "Times that a step went through a layer with experts", Counter, |desk| {
        vec![(Vec::new(), desk.books().passes as f64)]
    }),
    ("experts_used", "Distinct experts that ran in such a pass, summed over the passes", Counter, |desk| {
        vec![(Vec::new(), desk.books().used as f64)]
    }),
    ("expert_layers_switched", "Times that a serving layer took a new placement", Counter, |desk| {
        vec![(Vec::new(), desk.books().switched_layers as f64)]
    }),
    ("expert_layers_moving", "Layers that have yet to take the stored placement", Gauge, |desk| {
        vec![(Vec::new(), desk.books().moves().count() as f64)]
    }),
];

pub fn register(metrics: &Metrics, service: &Service) {
    for (name, help, kind, read) in SERIES {
        metrics.register(name, help, Series { service: service.clone(), kind, read });
    }
}

fn by_layer(desk: &Desk, label: &'static str, rows: impl Iterator<Item = impl Iterator<Item = f64>>) -> Samples {
    let layers = desk.layout.layers.iter().zip(rows);
    let samples = layers.flat_map(|(&layer, row)| {
        row.enumerate().map(move |(index, value)| (vec![("layer", layer), (label, index)], value))
    });
    samples.collect()
}

#[derive(Clone)]
struct Series {
    service: Service,
    kind: MetricType,
    read: Read,
}

impl fmt::Debug for Series {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Series").finish_non_exhaustive()
    }
}

impl EncodeMetric for Series {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> fmt::Result {
        for station in self.service.stations() {
            let (model, replica) = (label_value(&station.assignment.model.name), label_value(&station.assignment.id));
            for (numbers, value) in station.experts.iter().flat_map(self.read) {
                let mut labels = vec![("model", model.clone()), ("replica", replica.clone())];
                labels.extend(numbers.into_iter().map(|(name, number)| (name, number.to_string())));
                let mut series = encoder.encode_family(&labels)?;
                match self.kind {
                    Counter => series.encode_counter::<NoLabelSet, _, f64>(&value, None)?,
                    _ => series.encode_gauge(&value)?,
                }
            }
        }
        Ok(())
    }

    fn metric_type(&self) -> MetricType {
        self.kind
    }
}
