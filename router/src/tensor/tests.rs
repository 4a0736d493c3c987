use proptest::prelude::*;

use super::*;

fn saved(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../tests/fixtures/tensors/{name}.pt", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[test]
fn tensors_come_out_as_pytorch_sees_them() {
    let counted: Vec<f32> = (0..24_u8).map(f32::from).collect();
    let transposed = (0..6_u8).flat_map(|column| (1..4).map(move |row| f32::from(6 * row + column))).collect();
    for (name, shape, values, form) in [
        ("float32", vec![4, 6], counted.clone(), Form::Float32),
        ("float16_parameter", vec![1, 4, 6], counted, Form::Float32),
        ("bfloat16_view", vec![6, 3], transposed, Form::Bfloat16),
    ] {
        let tensor = read(&format!("{}\n", BASE64_STANDARD.encode(saved(name)))).unwrap();
        assert_eq!((&tensor.shape, tensor.floats().unwrap()), (&shape, values), "{name}");
        assert_eq!(tensor.into_features().unwrap().0, form, "{name}");
    }
    assert_eq!(read_saved(&saved("int64")).unwrap().integers().unwrap(), [1, 2, -3]);
}

#[test]
fn what_is_no_usable_tensor_is_refused_with_its_cause() {
    assert!(read("not base64!").unwrap_err().contains("base64"));
    assert!(read("AAAA").unwrap_err().contains("torch.save"));
    assert!(read_saved(&saved("expanded")).unwrap_err().contains("contiguous"));
    assert!(read_saved(&saved("dictionary")).unwrap_err().contains("something else"));
    assert!(read_saved(&saved("int64")).unwrap().into_features().unwrap_err().contains("integers"));
    assert!(Tensor::of_floats(vec![1], [f32::NAN]).into_features().unwrap_err().contains("NaN"));
}

proptest! {
    #[test]
    fn a_damaged_file_is_refused_or_has_as_many_values_as_its_shape(damage: Vec<(prop::sample::Index, u8)>) {
        let mut file = saved("bfloat16_view");
        for (place, byte) in damage.into_iter().take(4) {
            *place.get_mut(&mut file) = byte;
        }
        if let Ok(tensor) = read_saved(&file) {
            prop_assert_eq!(tensor.data.len(), tensor.shape.iter().product::<usize>() * tensor.dtype.bytes());
        }
    }
}
