// Runs assets/digits.onnx in ONNX Runtime, with qfuse as its execution provider.
//
//     c++ -std=c++17 examples/onnxruntime.cpp -lonnxruntime -o client
//     ./client PREFIX/lib/libqfuse.so cpu
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <array>
#include <iostream>

int main(int argc, char **argv) try {
    if (argc != 3) return std::cerr << "usage: " << argv[0] << " LIBRARY cpu|cuda:N\n", 2;
    const std::string library = argv[1], wanted = argv[2];

    Ort::Env env;
    env.RegisterExecutionProviderLibrary("qfuse", library);
    {
        std::vector<Ort::ConstEpDevice> chosen;
        for (const auto &device : env.GetEpDevices())
            if (device.EpName() == std::string("QfuseExecutionProvider") && device.EpMetadata().GetValue("device") == wanted)
                chosen.push_back(device);
        if (chosen.empty()) return std::cerr << "there is no device " << wanted << "\n", 1;

        Ort::SessionOptions options;
        options.AppendExecutionProvider_V2(env, chosen, std::unordered_map<std::string, std::string>{{"float", "f32"}});
        options.AddConfigEntry("optimization.disable_specified_optimizers",
                               "WeightBiasQuantization;DoubleQDQPairsRemover;QDQPropagationTransformer");
        // qfuse runs all of this model, so anything less is an error.
        options.AddConfigEntry("session.disable_cpu_ep_fallback", "1");
        Ort::Session session(env, "assets/digits.onnx", options);

        // A vertical stroke.
        std::array<float, 64> pixels{};
        for (int row = 0; row < 8; row++) pixels[8 * row + 3] = pixels[8 * row + 4] = 1;
        const int64_t shape[] = {1, 1, 8, 8};
        const auto host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
        const auto image = Ort::Value::CreateTensor(host, pixels.data(), pixels.size(), shape, 4);
        const char *input = "image", *output = "logits";
        const auto results = session.Run(Ort::RunOptions(), &input, &image, 1, &output, 1);
        const float *logits = results[0].GetTensorData<float>();
        std::cout << "the digit is " << std::max_element(logits, logits + 10) - logits << "\n";
    }
    env.UnregisterExecutionProviderLibrary("qfuse");
} catch (const Ort::Exception &error) {
    return std::cerr << error.what() << "\n", 1;
}
