use flotilla_proto::internal::Finish;

use super::{
    scripted::{Cue, update},
    *,
};

#[tokio::test]
async fn the_counts_are_the_same_however_tokens_are_grouped_into_updates() {
    for groups in [&[1, 1, 1, 1, 1][..], &[3, 1, 1], &[1, 4], &[5], &[0, 2, 3], &[2, 3, 0]] {
        let stage = Stage::new().await;
        let mut updates: Vec<_> = groups.iter().map(|&tokens| update(&vec![97; tokens], None)).collect();
        updates.last_mut().unwrap().set_finish(Finish::Length);
        stage.coordinator.cue(Cue::Send(updates.into_iter().map(Ok).collect()));
        let answer = stage.post(COMPLETE, json!({"prompt": [1], "max_tokens": 5})).await;
        assert_eq!(answer["usage"]["completion_tokens"], 5, "{groups:?}");
        for (name, count) in
            [("completion_tokens_total", 5), ("first_token_seconds_count", 1), ("inter_token_seconds_count", 4)]
        {
            assert_eq!(stage.metric(name).await, count, "{name} of {groups:?}");
        }
    }
}
