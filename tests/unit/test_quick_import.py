from programs import run_without


def test_a_worker_loads_no_optional_package_and_can_still_plot(tmp_path):
    source = f"""
        from orcalike.patches.keras.quick_import import import_keras
        import_keras()
        assert not {{"matplotlib", "sklearn"}} & sys.modules.keys()
        import keras, numpy, sklearn
        path = {str(tmp_path / "gallery.png")!r}
        keras.visualization.plot_image_gallery(numpy.zeros((1, 4, 4, 3)), path=path, show=False)
    """
    run_without([], source)
    assert (tmp_path / "gallery.png").stat().st_size > 0
